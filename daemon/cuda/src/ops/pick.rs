//! Sampling and scoring.

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Result, Tensor, bail};
use kvlodge_backend::{Adjustment, Draw, Pick, Picked, Sampler, Score, Token};

use super::{Kernel, Ops, REDUCE_BYTES, Scratch, expect};
use crate::batch::{upload, words};
use crate::driver::Launch;

/// To the kernel, this is -1.
const NONE: u32 = u32::MAX;
/// Room for a reduction, 256 bins, and three more numbers.
const SHARED_BYTES: usize = REDUCE_BYTES + (256 + 3) * size_of::<u64>();

/// The kernel's `Pick`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    row: u32,
    result: u32,
    given: u32,
    top: u32,
    mask: u32,
    first_adjustment: u32,
    adjustments: u32,
    top_k: u32,
    temperature: f32,
    floor: f32,
    top_p: f32,
    repetition_penalty: f32,
    uniform: u32,
}

/// Results that the GPU may still be working out.
pub struct Picks(Results);

enum Results {
    Ready(Vec<Option<Picked>>),
    Coming(Vec<Record>, Tensor),
}

impl Picks {
    /// One for each pick, in order.
    pub fn wait(self) -> Result<Vec<Option<Picked>>> {
        let (records, results) = match self.0 {
            Results::Ready(picked) => return Ok(picked),
            Results::Coming(records, results) => (records, results.to_vec1::<u32>()?),
        };
        let read = |record: &Record| {
            let mut pairs = results[record.result as usize..].chunks(2).map(|pair| (pair[0], f32::from_bits(pair[1])));
            let (token, logprob) = pairs.next().filter(|(token, _)| *token != NONE)?;
            let top = pairs.take(record.top as usize).filter(|(token, _)| *token != NONE);
            Some(Picked { token, score: (record.top != NONE).then(|| Score { logprob, top: top.collect() }) })
        };
        Ok(records.iter().map(read).collect())
    }
}

impl Ops {
    /// `picks` has an entry for each row of `logits`, which are of no use afterwards.
    pub fn pick(&self, logits: &Tensor, picks: &[Option<Pick>], scratch: &Scratch) -> Result<Picks> {
        let (most_rows, vocabulary) = scratch.candidates.dims2()?;
        expect(logits, DType::F32, &[picks.len().min(most_rows), vocabulary])?;
        if picks.len() > most_rows || !picks.iter().flatten().all(|pick| fits(pick, vocabulary)) {
            bail!("a pick does not fit the vocabulary");
        }
        let picks = picks.iter().enumerate().filter_map(|(row, pick)| Some((row, pick.as_ref()?)));
        if !self.is_fused(Kernel::Sampling) || picks.clone().next().is_none() {
            let mut sampler = Sampler::default();
            let pick = |(row, pick)| Ok(sampler.pick(&logits.get(row)?.force_contiguous()?.to_vec1()?, pick));
            return Ok(Picks(Results::Ready(picks.map(pick).collect::<Result<_>>()?)));
        }

        let mut records = Vec::new();
        let mut adjustments = Vec::new();
        let mut masks = Vec::<u32>::new();
        let mut result = 0;
        for (row, Pick { given, top, draw }) in picks {
            let Draw { temperature, top_p, repetition_penalty, uniform, .. } = *draw;
            let top = top.map(|top| top.min(vocabulary) as u32);
            records.push(Record {
                row: row as u32,
                result,
                given: given.unwrap_or(NONE),
                top: top.unwrap_or(NONE),
                mask: if draw.allowed.is_some() { masks.len() as u32 } else { NONE },
                first_adjustment: adjustments.len() as u32,
                adjustments: draw.adjustments.len() as u32,
                top_k: draw.top_k.min(vocabulary) as u32,
                temperature,
                floor: draw.floor(),
                top_p,
                repetition_penalty,
                uniform,
            });
            let record =
                |&Adjustment { token, is_repeated, shift }| [token, is_repeated.into(), f32::to_bits(shift), 0];
            adjustments.extend(draw.adjustments.iter().map(record));
            masks.extend(draw.allowed.iter().flatten());
            result += 2 * (1 + top.unwrap_or(0));
        }
        let [list, adjustments, masks] = upload(self.gpu.device(), [words(&records), words(&adjustments), &masks])?;
        let results = Tensor::zeros(result as usize, DType::U32, self.gpu.device())?;
        let launch = Launch { kernel: "pick_tokens", blocks: records.len(), threads: 1024, shared_bytes: SHARED_BYTES };
        let spans = [logits, &list, &adjustments, &masks, &scratch.candidates, &results];
        // SAFETY: the sizes, tokens and masks are checked above, and the lists were sized from the records.
        unsafe { self.gpu.launch(launch, &spans, &[vocabulary], &[]) }?;
        Ok(Picks(Results::Coming(records, results)))
    }
}

fn fits(pick: &Pick, vocabulary: usize) -> bool {
    let mut tokens = pick.draw.adjustments.iter().map(|adjustment| adjustment.token).chain(pick.given);
    tokens.all(|token: Token| (token as usize) < vocabulary)
        && pick.draw.allowed.as_ref().is_none_or(|words| words.len() == vocabulary.div_ceil(32))
}
