//! Finds a decoder's tensors in a checkpoint, and has a back end load each in its own form.

use kvlodge_checkpoint::{Checkpoint, StoredTensor, band_rows};

use crate::decoder::{Decoder, Experts, ExpertsLayout, Linear, Norm, Vector};
use crate::error::Result;

/// A decoder's weights in one form, in the order of its own lists.
pub(crate) struct Weights<Matrix, Gain, Mixture> {
    pub embedding: Matrix,
    /// None when the embedding is also the head.
    head: Option<Matrix>,
    /// Of the layers' own inputs.
    pub layer_table: Option<Matrix>,
    pub norms: Vec<Gain>,
    pub vectors: Vec<Gain>,
    pub linears: Vec<Matrix>,
    pub experts: Vec<Mixture>,
}

impl<Matrix, Gain, Mixture> Weights<Matrix, Gain, Mixture> {
    pub fn head(&self) -> &Matrix {
        self.head.as_ref().unwrap_or(&self.embedding)
    }

    /// The embedding, and a head of its own if there is one.
    pub fn tables(&self) -> impl Iterator<Item = &Matrix> {
        std::iter::once(&self.embedding).chain(&self.head)
    }

    /// All but the experts and their routers.
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        self.tables().chain(&self.layer_table).chain(&self.linears)
    }
}

/// Turns stored tensors into what one back end computes with.
pub(crate) trait Loader: Sync {
    type Matrix: Send;
    type Gain;
    type Experts: Send;

    fn matrix(&self, stored: &StoredLinear) -> Result<Self::Matrix>;

    fn gain(&self, values: Vec<f32>) -> Result<Self::Gain>;

    fn experts(&self, stored: &StoredExperts) -> Result<Self::Experts>;
}

pub(crate) type Loaded<L> = Weights<<L as Loader>::Matrix, <L as Loader>::Gain, <L as Loader>::Experts>;

/// Tensors whose shapes are right, and whose values have not been read.
pub(crate) type StoredWeights<'a> = Weights<StoredLinear<'a>, StoredGain<'a>, StoredExperts<'a>>;

/// A checkpoint, in which a tensor may be under an alias.
#[derive(Clone, Copy)]
struct Finder<'a> {
    decoder: &'a Decoder,
    checkpoint: &'a dyn Checkpoint,
}

impl<'a> Finder<'a> {
    fn name(self, name: &str) -> String {
        self.decoder.stored_name(name, |name| self.checkpoint.has_optional(name))
    }

    fn has(self, name: &str) -> bool {
        self.checkpoint.has_optional(&self.name(name))
    }

    fn tensor(self, name: &str, shape: &[usize]) -> Result<StoredTensor<'a>> {
        Ok(self.checkpoint.tensor(&self.name(name), shape)?)
    }
}

pub(crate) struct StoredGain<'a> {
    tensor: Option<StoredTensor<'a>>,
    len: usize,
    offset: f32,
    scale: f32,
    /// How many values in a row the tensor has for each of `len`.
    taps: usize,
}

impl<'a> StoredGain<'a> {
    fn of_norm(norm: &Norm, finder: Finder<'a>) -> Result<Self> {
        let tensor = norm.tensor.as_ref().map(|name| finder.tensor(name, &[norm.width])).transpose()?;
        Ok(Self { tensor, len: norm.width, offset: norm.offset, scale: norm.scale, taps: 1 })
    }

    fn of_vector(vector: &Vector, finder: Finder<'a>) -> Result<Self> {
        let shape = vector.taps.map_or(vec![vector.len], |taps| vec![vector.len, 1, taps]);
        let tensor = Some(finder.tensor(&vector.tensor, &shape)?);
        Ok(Self { tensor, len: vector.len, offset: 0.0, scale: 1.0, taps: vector.taps.unwrap_or(1) })
    }

    fn values(&self) -> Result<Vec<f32>> {
        let stored = self.tensor.as_ref().map_or_else(|| Ok(vec![0.0; self.len]), StoredTensor::floats)?;
        let by_tap = (0..self.taps).flat_map(|tap| stored.iter().skip(tap).step_by(self.taps));
        Ok(by_tap.map(|value| self.offset + self.scale * value).collect())
    }
}

#[derive(Clone)]
pub(crate) struct StoredLinear<'a> {
    pub linear: &'a Linear,
    /// One for each module, or one for all.
    pub weights: Vec<StoredTensor<'a>>,
    /// As many, or none.
    pub biases: Vec<StoredTensor<'a>>,
    /// Whether its one tensor has a row for each input.
    pub is_transposed: bool,
    /// Whether its one tensor and its bias have each gate just before the output that it gates.
    pub is_interleaved: bool,
}

pub(crate) struct StoredExperts<'a> {
    pub router: StoredLinear<'a>,
    gate_ups: Vec<StoredLinear<'a>>,
    downs: Vec<StoredLinear<'a>>,
}

impl<'a> StoredLinear<'a> {
    pub fn new(linear: &'a Linear, weights: Vec<StoredTensor<'a>>, biases: Vec<StoredTensor<'a>>) -> Self {
        Self { linear, weights, biases, is_transposed: false, is_interleaved: false }
    }

    fn find(linear: &'a Linear, finder: Finder<'a>) -> Result<Self> {
        Self::find_under("", linear, &[], finder)
    }

    /// `prefix` comes before each module's name, and the dimensions in `stack` before each tensor's own.
    fn find_under(prefix: &str, linear: &'a Linear, stack: &[usize], finder: Finder<'a>) -> Result<Self> {
        let mut stored = Self::new(linear, Vec::new(), Vec::new());
        for module in &linear.modules {
            let find = |suffix: &str, shape: &[usize]| {
                finder.tensor(&format!("{prefix}{}.{suffix}", module.name), &[stack, shape].concat())
            };
            stored.weights.push(find("weight", &[module.outputs, linear.inputs])?);
            if linear.has_bias {
                stored.biases.push(find("bias", &[module.outputs])?);
            }
        }
        Ok(stored)
    }

    /// One for each expert. `stack_name` is what transformers calls all of them as one tensor.
    fn find_experts(experts: &Experts, linear: &'a Linear, stack_name: &str, finder: Finder<'a>) -> Result<Vec<Self>> {
        let (count, outputs) = (experts.count, linear.outputs());
        let stack = match &experts.layout {
            ExpertsLayout::Stacked => Self::find_under("", linear, &[count], finder)?,
            ExpertsLayout::Listed { parent } => {
                let name = format!("{parent}.{stack_name}");
                if !finder.has(&name) {
                    let find = |expert| Self::find_under(&format!("{parent}.{expert}."), linear, &[], finder);
                    return (0..count).map(find).collect();
                }
                Self::new(linear, vec![finder.tensor(&name, &[count, outputs, linear.inputs])?], Vec::new())
            }
            ExpertsLayout::Interleaved => {
                let name = &linear.modules[0].name;
                // In MXFP4 they have a row for each output.
                let is_transposed = !finder.has(&format!("{name}_blocks"));
                let [rows, columns] = if is_transposed { [linear.inputs, outputs] } else { [outputs, linear.inputs] };
                let weight = finder.tensor(name, &[count, rows, columns])?;
                if is_transposed && weight.quantized().is_some() {
                    return Err(weight
                        .error("is quantized with a row for each input: these experts can be quantized only in MXFP4")
                        .into());
                }
                let bias = finder.tensor(&format!("{name}_bias"), &[count, outputs])?;
                Self { is_transposed, is_interleaved: linear.is_gated, ..Self::new(linear, vec![weight], vec![bias]) }
            }
        };
        Ok((0..count).map(|expert| stack.pick(expert)).collect())
    }

    /// One of a stack.
    fn pick(&self, index: usize) -> Self {
        let pick = |tensors: &[StoredTensor<'a>]| tensors.iter().map(|tensor| tensor.row(index)).collect();
        Self { weights: pick(&self.weights), biases: pick(&self.biases), ..*self }
    }

    /// The output that a row gives, where the rows of all tensors are counted in turn.
    pub fn output(&self, row: usize) -> usize {
        if self.is_interleaved { row % 2 * self.linear.outputs() / 2 + row / 2 } else { row }
    }

    /// Gives all modules' rows, a band at a time, each band with the number of its first output.
    pub fn bands(&self, mut take: impl FnMut(usize, &[f32]) -> Result<()>) -> Result<()> {
        if !self.is_interleaved {
            return self.bands_as_stored(take);
        }
        self.bands_as_stored(|first, band| {
            let [gates, ups] = alternate(band, self.linear.inputs);
            take(self.output(first), &gates)?;
            take(self.output(first + 1), &ups)
        })
    }

    fn bands_as_stored(&self, mut take: impl FnMut(usize, &[f32]) -> Result<()>) -> Result<()> {
        for (module, weight) in self.weights.iter().enumerate() {
            let above = self.linear.first_output(module);
            if self.is_transposed {
                transposed_bands(weight, &mut take)?;
            } else {
                weight.float_bands(|first, band| take(above + first, band))?;
            }
        }
        Ok(())
    }

    /// One for each output, or none.
    pub fn bias(&self) -> Result<Vec<f32>> {
        let bias = self.biases.iter().map(StoredTensor::floats).collect::<Result<Vec<_>, _>>()?.concat();
        Ok(if self.is_interleaved { alternate(&bias, 1).concat() } else { bias })
    }
}

/// The even rows, and the odd ones.
fn alternate(rows: &[f32], width: usize) -> [Vec<f32>; 2] {
    [0, 1].map(|first| rows.chunks(width).skip(first).step_by(2).collect::<Vec<_>>().concat())
}

fn transposed_bands(weight: &StoredTensor, take: &mut impl FnMut(usize, &[f32]) -> Result<()>) -> Result<()> {
    let (values, inputs, outputs) = (weight.floats()?, weight.rows(), weight.columns());
    for first in (0..outputs).step_by(band_rows(inputs)) {
        let mut band = vec![0.0; band_rows(inputs).min(outputs - first) * inputs];
        for (input, values) in values.chunks(outputs).enumerate() {
            for (row, value) in band.chunks_mut(inputs).zip(&values[first..]) {
                row[input] = *value;
            }
        }
        take(first, &band)?;
    }
    Ok(())
}

impl<'a> StoredExperts<'a> {
    fn find(experts: &'a Experts, finder: Finder<'a>) -> Result<Self> {
        let first_stack = if experts.gate_up.is_gated { "gate_up_proj" } else { "up_proj" };
        Ok(Self {
            router: StoredLinear::find(&experts.router, finder)?,
            gate_ups: StoredLinear::find_experts(experts, &experts.gate_up, first_stack, finder)?,
            downs: StoredLinear::find_experts(experts, &experts.down, "down_proj", finder)?,
        })
    }

    pub fn gate_ups(&self) -> impl Iterator<Item = StoredLinear<'a>> {
        self.gate_ups.iter().cloned()
    }

    pub fn downs(&self) -> impl Iterator<Item = StoredLinear<'a>> {
        self.downs.iter().cloned()
    }
}

impl<'a> StoredWeights<'a> {
    /// Checks every shape, so that no memory is set aside for one that the files do not have.
    pub fn find(decoder: &'a Decoder, checkpoint: &'a dyn Checkpoint) -> Result<Self> {
        let finder = Finder { decoder, checkpoint };
        let linears = decoder.linears.iter().map(|linear| StoredLinear::find(linear, finder));
        let experts = decoder.experts.iter().map(|experts| StoredExperts::find(experts, finder));
        let (linears, experts) = (linears.collect::<Result<_>>()?, experts.collect::<Result<_>>()?);
        let norms = decoder.norms.iter().map(|norm| StoredGain::of_norm(norm, finder));
        let vectors = decoder.vectors.iter().map(|vector| StoredGain::of_vector(vector, finder));
        let (norms, vectors) = (norms.collect::<Result<_>>()?, vectors.collect::<Result<_>>()?);
        let layer_table = decoder.layer_inputs.as_ref().map(|inputs| StoredLinear::find(&inputs.table, finder));
        let (embedding, head) = tables(finder)?;
        Ok(Self { embedding, head, layer_table: layer_table.transpose()?, norms, vectors, linears, experts })
    }

    /// All but the routers.
    pub fn matrices_and_experts(&self) -> impl Iterator<Item = StoredLinear<'a>> {
        let experts = self.experts.iter().flat_map(|experts| experts.gate_ups().chain(experts.downs()));
        self.matrices().cloned().chain(experts)
    }

    pub fn load<L: Loader>(&self, loader: &L, threads: usize) -> Result<Loaded<L>> {
        let matrices: Vec<_> = self.matrices().collect();
        let mut matrices = in_parallel(&matrices, threads, |stored| loader.matrix(stored))?.into_iter();
        let gains =
            |gains: &[StoredGain]| gains.iter().map(|gain| loader.gain(gain.values()?)).collect::<Result<Vec<_>>>();
        Ok(Weights {
            embedding: matrices.next().expect("the embedding comes first"),
            head: self.head.as_ref().and_then(|_| matrices.next()),
            layer_table: self.layer_table.as_ref().and_then(|_| matrices.next()),
            linears: matrices.collect(),
            norms: gains(&self.norms)?,
            vectors: gains(&self.vectors)?,
            experts: in_parallel(&self.experts, threads, |stored| loader.experts(stored))?,
        })
    }
}

/// The embedding and the head. As in transformers, tied ones are one matrix under either name, unless the checkpoint
/// has two that differ.
fn tables(finder: Finder<'_>) -> Result<(StoredLinear<'_>, Option<StoredLinear<'_>>)> {
    let decoder = finder.decoder;
    let find = |linear| StoredLinear::find(linear, finder);
    let is_stored = |linear: &Linear| finder.has(&format!("{}.weight", linear.modules[0].name));
    if decoder.is_tied && !is_stored(&decoder.head) {
        return Ok((find(&decoder.embedding)?, None));
    }
    if decoder.is_tied && !is_stored(&decoder.embedding) {
        return Ok((find(&decoder.head)?, None));
    }
    let (embedding, head) = (find(&decoder.embedding)?, find(&decoder.head)?);
    let is_copy = decoder.is_tied && embedding.weights[0].has_same_floats(&head.weights[0])?;
    Ok((embedding, (!is_copy).then_some(head)))
}

/// Each thread takes the next item that is left, since the items differ much in size.
fn in_parallel<T: Sync, U: Send>(items: &[T], threads: usize, work: impl Fn(&T) -> Result<U> + Sync) -> Result<Vec<U>> {
    let next = std::sync::atomic::AtomicUsize::new(0);
    let take_some = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
        let indices = indices.take_while(|&index| index < items.len());
        indices.map(|index| Ok((index, work(&items[index])?))).collect::<Result<Vec<_>>>()
    };
    let mut done = std::thread::scope(|scope| {
        let others: Vec<_> = (1..threads.min(items.len())).map(|_| scope.spawn(take_some)).collect();
        let mut done = take_some()?;
        for other in others {
            done.extend(other.join().expect("loading does not panic")?);
        }
        Result::<_>::Ok(done)
    })?;
    done.sort_by_key(|(index, _)| *index);
    Ok(done.into_iter().map(|(_, result)| result).collect())
}
