//! Finds a decoder's tensors in a checkpoint, and has a back end load each in its own form.

use kvlodge_checkpoint::{Checkpoint, StoredTensor};

use crate::decoder::{Decoder, Experts, Linear};
use crate::error::Result;

/// A decoder's weights in one form, in the order of its own lists.
pub(crate) struct Weights<Matrix, Gain, Mixture> {
    pub embedding: Matrix,
    /// None when the embedding is also the head.
    head: Option<Matrix>,
    pub norms: Vec<Gain>,
    pub linears: Vec<Matrix>,
    pub experts: Vec<Mixture>,
}

impl<Matrix, Gain, Mixture> Weights<Matrix, Gain, Mixture> {
    pub fn head(&self) -> &Matrix {
        self.head.as_ref().unwrap_or(&self.embedding)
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
pub(crate) type StoredWeights<'a> = Weights<StoredLinear<'a>, StoredTensor<'a>, StoredExperts<'a>>;

#[derive(Clone)]
pub(crate) struct StoredLinear<'a> {
    pub linear: &'a Linear,
    /// One for each module.
    pub weights: Vec<StoredTensor<'a>>,
    /// As many, or none.
    pub biases: Vec<StoredTensor<'a>>,
}

pub(crate) struct StoredExperts<'a> {
    pub router: StoredLinear<'a>,
    count: usize,
    gate_up: StoredLinear<'a>,
    down: StoredLinear<'a>,
}

impl<'a> StoredLinear<'a> {
    /// `stack` has the dimensions that come before each tensor's own.
    fn find(linear: &'a Linear, stack: &[usize], checkpoint: &'a dyn Checkpoint) -> Result<Self> {
        let mut stored = Self { linear, weights: Vec::new(), biases: Vec::new() };
        for module in &linear.modules {
            let find = |suffix: &str, shape: &[usize]| {
                checkpoint.tensor(&format!("{}.{suffix}", module.name), &[stack, shape].concat())
            };
            stored.weights.push(find("weight", &[module.outputs, linear.inputs])?);
            if linear.has_bias {
                stored.biases.push(find("bias", &[module.outputs])?);
            }
        }
        Ok(stored)
    }

    /// One of a stack.
    fn pick(&self, index: usize) -> Self {
        let pick = |tensors: &[StoredTensor<'a>]| tensors.iter().map(|tensor| tensor.row(index)).collect();
        Self { linear: self.linear, weights: pick(&self.weights), biases: pick(&self.biases) }
    }

    /// Gives all modules' rows, a band at a time, each band with the number of its first output.
    pub fn bands(&self, mut take: impl FnMut(usize, &[f32]) -> Result<()>) -> Result<()> {
        for (module, weight) in self.weights.iter().enumerate() {
            let above = self.linear.first_output(module);
            weight.float_bands(|first, band| take(above + first, band))?;
        }
        Ok(())
    }

    /// One for each output, or none.
    pub fn bias(&self) -> Result<Vec<f32>> {
        Ok(self.biases.iter().map(StoredTensor::floats).collect::<Result<Vec<_>, _>>()?.concat())
    }
}

impl<'a> StoredExperts<'a> {
    fn find(experts: &'a Experts, checkpoint: &'a dyn Checkpoint) -> Result<Self> {
        Ok(Self {
            router: StoredLinear::find(&experts.router, &[], checkpoint)?,
            count: experts.count,
            gate_up: StoredLinear::find(&experts.gate_up, &[experts.count], checkpoint)?,
            down: StoredLinear::find(&experts.down, &[experts.count], checkpoint)?,
        })
    }

    pub fn gate_ups(&self) -> impl Iterator<Item = StoredLinear<'a>> {
        (0..self.count).map(|expert| self.gate_up.pick(expert))
    }

    pub fn downs(&self) -> impl Iterator<Item = StoredLinear<'a>> {
        (0..self.count).map(|expert| self.down.pick(expert))
    }
}

impl<'a> StoredWeights<'a> {
    /// Checks every shape, so that no memory is set aside for one that the files do not have.
    pub fn find(decoder: &'a Decoder, checkpoint: &'a dyn Checkpoint) -> Result<Self> {
        let gain = |module: &str, width| checkpoint.tensor(&format!("{module}.weight"), &[width]);
        let linears = decoder.linears.iter().map(|linear| StoredLinear::find(linear, &[], checkpoint));
        let experts = decoder.experts.iter().map(|experts| StoredExperts::find(experts, checkpoint));
        let (linears, experts) = (linears.collect::<Result<_>>()?, experts.collect::<Result<_>>()?);
        let norms = decoder.norms.iter().map(|norm| gain(&norm.module, norm.width)).collect::<Result<_, _>>()?;
        let (embedding, head) = tables(decoder, checkpoint)?;
        Ok(Self { embedding, head, norms, linears, experts })
    }

    /// All but the routers.
    pub fn matrices_and_experts(&self) -> impl Iterator<Item = StoredLinear<'a>> {
        let experts = self.experts.iter().flat_map(|experts| experts.gate_ups().chain(experts.downs()));
        self.matrices().cloned().chain(experts)
    }

    /// The embedding, and a head of its own if there is one.
    pub fn tables(&self) -> impl Iterator<Item = &StoredLinear<'a>> {
        std::iter::once(&self.embedding).chain(&self.head)
    }

    /// All but the experts and their routers.
    pub fn matrices(&self) -> impl Iterator<Item = &StoredLinear<'a>> {
        self.tables().chain(&self.linears)
    }

    pub fn load<L: Loader>(&self, loader: &L, threads: usize) -> Result<Loaded<L>> {
        let matrices: Vec<_> = self.matrices().collect();
        let mut matrices = in_parallel(&matrices, threads, |stored| loader.matrix(stored))?.into_iter();
        Ok(Weights {
            embedding: matrices.next().expect("the embedding comes first"),
            head: self.head.as_ref().and_then(|_| matrices.next()),
            linears: matrices.collect(),
            norms: self.norms.iter().map(|gain| loader.gain(gain.floats()?)).collect::<Result<_>>()?,
            experts: in_parallel(&self.experts, threads, |stored| loader.experts(stored))?,
        })
    }
}

/// The embedding and the head. As in transformers, tied ones are one matrix under either name, unless the checkpoint
/// has two that differ.
fn tables<'a>(
    decoder: &'a Decoder,
    checkpoint: &'a dyn Checkpoint,
) -> Result<(StoredLinear<'a>, Option<StoredLinear<'a>>)> {
    let find = |linear| StoredLinear::find(linear, &[], checkpoint);
    let is_stored = |linear: &Linear| checkpoint.has_optional(&format!("{}.weight", linear.modules[0].name));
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
