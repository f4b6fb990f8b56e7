//! Matrix products.

use candle_core::{DType, Result, Tensor};

use super::{Kernel, Ops, expect, store};
use crate::driver::{Product, int};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    Replace,
    Add,
}

impl Ops {
    /// `input · weightᵀ`, both in bf16, into f32 or bf16.
    pub fn multiply(&self, input: &Tensor, weight: &Tensor, out: &Tensor, write: Write) -> Result<()> {
        let ((rows, outputs), inputs, is_f32) = (out.dims2()?, input.dim(1)?, out.dtype() == DType::F32);
        expect(input, DType::BF16, &[rows, inputs])?;
        expect(weight, DType::BF16, &[outputs, inputs])?;
        expect(out, if is_f32 { DType::F32 } else { DType::BF16 }, &[rows, outputs])?;
        if !self.is_fused(Kernel::Multiply) {
            let product = input.matmul(&weight.t()?)?.to_dtype(out.dtype())?;
            return store(out, &if write == Write::Add { (out + product)? } else { product });
        }
        // To cuBLAS, a matrix in rows is its transpose in columns.
        let address = |tensor| self.gpu.span(tensor).map(|span| span.address);
        let (a, b, c, beta) = (address(weight)?, address(input)?, address(out)?, f32::from(write == Write::Add));
        let product = Product { m: int(outputs)?, n: int(rows)?, k: int(inputs)?, a, b, c, beta, is_f32 };
        // SAFETY: the sizes and types are checked above.
        unsafe { self.gpu.driver.multiply(&product) }
    }
}
