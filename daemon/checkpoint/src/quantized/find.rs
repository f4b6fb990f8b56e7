//! The tensors in which each method keeps a matrix.

use super::scheme::{Code, Method, Scheme, Variant};
use super::tensor::{Layout, QuantizedTensor};
use crate::{Checkpoint, Encoding, Result, Safetensors, StoredTensor};

/// Tensors beside a `weight` that would change its product.
const UNSUPPORTED_SCALES: [&str; 3] = ["weight_global_scale", "weight_scale_2", "pre_quant_scale"];

/// Gives each quantized matrix under the name and in the shape that it would have unquantized, and other tensors as
/// they are. MXFP4's matrices, like all others, have a row for each output.
pub struct QuantizedFiles<'a> {
    pub files: &'a Safetensors,
    pub scheme: &'a Scheme,
}

/// A matrix, or a stack of them, that is asked for.
struct Wanted<'a> {
    name: &'a str,
    stack: &'a [usize],
    rows: usize,
    columns: usize,
}

impl Wanted<'_> {
    fn shape(&self, own: &[usize]) -> Vec<usize> {
        [self.stack, own].concat()
    }

    fn grid(&self, variant: &Variant) -> [usize; 2] {
        [self.rows.div_ceil(variant.block[0]), self.columns.div_ceil(variant.block[1])]
    }

    fn block(&self, variant: &Variant) -> [usize; 2] {
        [variant.block[0].min(self.rows), variant.block[1].min(self.columns)]
    }
}

/// Another tensor of the module whose weight has this name.
fn sibling(weight: &str, name: &str) -> String {
    format!("{}.{name}", weight.strip_suffix(".weight").unwrap_or(weight))
}

impl Checkpoint for QuantizedFiles<'_> {
    fn has_optional(&self, name: &str) -> bool {
        self.files.has_optional(name) || self.codes(name).is_some()
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'_>> {
        let (Some(codes), [stack @ .., rows, columns]) = (self.codes(name), shape) else {
            return self.files.tensor(name, shape);
        };
        if let Some(scale) = UNSUPPORTED_SCALES.iter().find_map(|scale| self.files.find(&sibling(name, scale)).ok()) {
            return Err(scale.error("would change its module's product, and is not supported"));
        }
        let wanted = Wanted { name, stack, rows: *rows, columns: *columns };
        let quantized = match self.scheme.method {
            Method::Awq | Method::Gptq { .. } => self.by_inputs(&wanted, &codes.name)?,
            Method::Fp8 | Method::CompressedTensors | Method::Mxfp4 => self.by_outputs(&wanted, &codes)?,
        };
        Ok(StoredTensor::of_codes(name, shape, quantized))
    }
}

impl<'a> QuantizedFiles<'a> {
    /// The tensor with a weight's codes, unless that weight is left unquantized.
    fn codes(&self, name: &str) -> Option<StoredTensor<'a>> {
        let find = |name: &str| self.files.find(name).ok();
        let fp8 = || find(name).filter(|tensor| tensor.encoding == Encoding::F8_E4M3);
        match self.scheme.method {
            Method::Awq | Method::Gptq { .. } => find(&sibling(name, "qweight")),
            Method::CompressedTensors => find(&format!("{name}_packed")).or_else(fp8),
            Method::Fp8 => fp8(),
            Method::Mxfp4 => find(&format!("{name}_blocks")),
        }
    }

    fn typed(&self, name: &str, shape: &[usize], encoding: Encoding) -> Result<StoredTensor<'a>> {
        let tensor = self.files.tensor(name, shape)?;
        if tensor.encoding != encoding {
            return Err(tensor.error(&format!("has type {}, but its format needs {encoding}", tensor.encoding)));
        }
        Ok(tensor)
    }

    /// `g_idx`, if it is needed or there.
    fn groups(&self, name: &str, wanted: &Wanted, is_needed: bool) -> Result<Option<StoredTensor<'a>>> {
        let is_read = is_needed || self.files.has_optional(name);
        is_read.then(|| self.typed(name, &wanted.shape(&[wanted.columns]), Encoding::I32)).transpose()
    }

    /// AWQ and GPTQ, whose tensors have a column for each output.
    fn by_inputs(&self, wanted: &Wanted, codes: &str) -> Result<QuantizedTensor<'a>> {
        let (&Wanted { name, rows, columns, .. }, variant) = (wanted, &self.scheme.variants[0]);
        let (layout, shape) = match self.scheme.method {
            Method::Gptq { is_first_version } => (Layout::Gptq { is_first_version }, [columns.div_ceil(8), rows]),
            _ => (Layout::Awq, [columns, rows.div_ceil(8)]),
        };
        let [_, spans] = wanted.grid(variant);
        Ok(QuantizedTensor {
            code: Code::Int4,
            shape: [rows, columns],
            block: wanted.block(variant),
            layout,
            codes: self.typed(codes, &wanted.shape(&shape), Encoding::I32)?,
            scales: self.files.tensor(&sibling(name, "scales"), &wanted.shape(&[spans, rows]))?,
            zeros: Some(self.typed(
                &sibling(name, "qzeros"),
                &wanted.shape(&[spans, rows.div_ceil(8)]),
                Encoding::I32,
            )?),
            groups: self.groups(&sibling(name, "g_idx"), wanted, variant.has_act_order)?,
        })
    }

    /// The other methods, whose tensors have a row for each output.
    fn by_outputs(&self, wanted: &Wanted, codes: &StoredTensor) -> Result<QuantizedTensor<'a>> {
        let &Wanted { name, rows, columns, .. } = wanted;
        let method = self.scheme.method;
        let (code, shape, encoding) = match (method, codes.encoding) {
            (Method::Mxfp4, _) => (Code::E2m1, vec![rows, columns.div_ceil(32), 16], Encoding::U8),
            (_, Encoding::F8_E4M3) => (Code::E4m3, vec![rows, columns], Encoding::F8_E4M3),
            (_, Encoding::U8) => (Code::E2m1, vec![rows, columns.div_ceil(2)], Encoding::U8),
            _ => (Code::Int4, vec![rows, columns.div_ceil(8)], Encoding::I32),
        };
        if self.scheme.variants.iter().all(|variant| variant.code != code) {
            return Err(
                codes.error(&format!("has type {}, which `quantization_config` has no group for", codes.encoding))
            );
        }
        let codes = self.typed(&codes.name, &wanted.shape(&shape), encoding)?;
        let suffix = match method {
            Method::Mxfp4 => "scales",
            // Despite the name, the codes are multiplied by it.
            Method::Fp8 if !self.files.has_optional(&format!("{name}_scale")) => "scale_inv",
            _ => "scale",
        };
        let mut scales = self.files.find(&format!("{name}_{suffix}"))?;
        let zeros = format!("{name}_zero_point");
        let variant = self.variant(wanted, code, &scales, self.files.has_optional(&zeros))?;
        let grid = wanted.grid(&variant);
        scales.shape = wanted.shape(&grid);
        let zeros = || self.typed(&zeros, &wanted.shape(&[rows.div_ceil(8), grid[1]]), Encoding::I32);
        Ok(QuantizedTensor {
            code,
            shape: [rows, columns],
            block: wanted.block(&variant),
            layout: Layout::Rows,
            codes,
            scales,
            zeros: variant.has_zeros.then(zeros).transpose()?,
            groups: self.groups(&format!("{name}_g_idx"), wanted, variant.has_act_order)?,
        })
    }

    /// The one of the scheme's variants that gives scales of this shape.
    fn variant(&self, wanted: &Wanted, code: Code, scales: &StoredTensor, has_zeros: bool) -> Result<Variant> {
        // Writers differ in the dimensions of 1 that they keep.
        let squeezed = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
        let shape = |variant: &Variant| wanted.shape(&wanted.grid(variant));
        let possible = self.scheme.variants.iter().filter(|variant| variant.code == code);
        let fitting: Vec<_> =
            possible.clone().filter(|variant| squeezed(&shape(variant)) == squeezed(&scales.shape)).collect();
        let Some(&first) = fitting.first() else {
            let shapes = possible.map(|variant| format!("{:?}", shape(variant))).collect::<Vec<_>>().join(" or ");
            return Err(scales.error(&format!("has shape {:?}, but the configuration needs {shapes}", scales.shape)));
        };
        if fitting.iter().any(|other| wanted.block(other) != wanted.block(first)) {
            return Err(scales.error("has a shape that fits two of the groups in `quantization_config`"));
        }
        let has_act_order = fitting.iter().all(|variant| variant.has_act_order);
        let chosen = fitting.into_iter().find(|variant| variant.has_zeros == has_zeros).unwrap_or(first);
        Ok(Variant { has_act_order, ..*chosen })
    }
}
