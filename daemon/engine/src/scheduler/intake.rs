//! Taking a request, or saying at once why not.

use kvlodge_backend::{Adapter, Token};
use kvlodge_cache::{Chain, Content, LargestRequest, PrefixLookup, Refusal, Tenant};

use super::Scheduler;
use super::job::{Job, Sequence};
use crate::{Elsewhere, Rejection, Request};

const MAX_WAITING: usize = 256;

impl From<Refusal> for Rejection {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::UnknownTenant => Self::UnknownTenant,
            Refusal::UnknownAdapter => Self::AdapterGone,
            Refusal::TooManyUnlisted { limit } => Self::TooManyUnlisted { limit },
        }
    }
}

impl Scheduler {
    pub fn largest_request(&self, tenant: &Tenant) -> Result<LargestRequest, Rejection> {
        if !self.has_policy {
            return Err(Rejection::NoPolicy);
        }
        Ok(self.cache.largest_request(tenant)?)
    }

    pub fn submit(&mut self, request: Request, elsewhere: Elsewhere) -> Result<(), Rejection> {
        let (chain, size) = self.open(&request)?;
        self.enqueue(request, chain, size)?.elsewhere = elsewhere;
        self.recent_requests.count(self.now);
        Ok(())
    }

    pub fn lookup_prefix(&mut self, request: &Request) -> Result<PrefixLookup, Rejection> {
        let (chain, _) = self.open(request)?;
        let lookup = self.cache.lookup_prefix(&chain);
        self.cache.close(chain);
        Ok(lookup)
    }

    /// The request's chain, and the most tokens that it may reach.
    fn open(&mut self, request: &Request) -> Result<(Chain, usize), Rejection> {
        let size = self.size(&request.tenant, request.prompt.len(), request.max_tokens)?;
        let biased = request.sampling.logit_bias.iter().map(|(token, _)| token);
        self.check_vocabulary(request.prompt.iter().chain(biased))?;
        let content = Content {
            tokens: request.prompt.clone(),
            adapter: request.adapter.as_ref().and_then(|one| Some((adapter_start(one, &request.prompt)?, one.digest))),
            images: request.media.iter().map(|media| (media.start..media.start + media.len, media.identity)).collect(),
        };
        Ok((self.cache.open(&request.tenant, request.cache_salt.as_deref(), content)?, size))
    }

    pub(super) fn check_vocabulary<'a>(&self, tokens: impl IntoIterator<Item = &'a Token>) -> Result<(), Rejection> {
        let vocabulary = self.shape.vocabulary;
        let unknown = tokens.into_iter().find(|token| **token as usize >= vocabulary);
        unknown.map_or(Ok(()), |&token| Err(Rejection::UnknownToken { token, vocabulary }))
    }

    pub(super) fn enqueue(&mut self, request: Request, chain: Chain, size: usize) -> Result<&mut Job, Rejection> {
        let started = request.adapter.and_then(|adapter| Some((adapter_start(&adapter, &request.prompt)?, adapter)));
        let (id, account) = (self.next_serial(), chain.account());
        let queue = self.queues.entry(account).or_default();
        if queue.unadmitted >= MAX_WAITING {
            self.cache.close(chain);
            return Err(Rejection::QueueFull { limit: MAX_WAITING });
        }
        let mut choices = request.choices.into_iter();
        queue.sequences.push_back(Sequence::new(id, 0, chain, choices.next().flatten()));
        queue.unadmitted += 1;
        let job = Job {
            tenant: request.tenant,
            account,
            adapter_from: started.as_ref().map_or(0, |(from, _)| *from),
            adapter: started.map(|(_, adapter)| adapter),
            media: request.media,
            max_tokens: request.max_tokens,
            size,
            sampling: request.sampling,
            stop_tokens: request.stop_tokens,
            logprobs: request.logprobs,
            prompt_logprobs: request.prompt_logprobs,
            scored: 0,
            open_choices: 1 + choices.len(),
            later_choices: choices.collect(),
            listener: request.listener,
            submitted: self.now,
            is_admitted: false,
            unannounced: None,
            elsewhere: Elsewhere::default(),
            only_restores: false,
        };
        Ok(self.jobs.entry(id).or_insert(job))
    }

    pub(super) fn size(&self, tenant: &Tenant, prompt: usize, max_tokens: Option<usize>) -> Result<usize, Rejection> {
        let largest = self.largest_request(tenant)?;
        if prompt == 0 {
            Err(Rejection::EmptyPrompt)
        } else if prompt.saturating_add(max_tokens.unwrap_or(0)) > largest.tokens {
            Err(Rejection::TooLarge { prompt, max_tokens: max_tokens.unwrap_or(0), largest })
        } else {
            Ok(max_tokens.map_or(largest.tokens, |max_tokens| prompt + max_tokens))
        }
    }

    /// A request that has not been admitted comes under the new policy, or fails as it would if it arrived now.
    pub(super) fn recheck_waiting(&mut self) {
        let mut queues = std::mem::take(&mut self.queues);
        queues.values_mut().for_each(|queue| queue.unmet_need = None);
        let mut refused = Vec::new();
        for sequence in queues.values_mut().flat_map(|queue| &mut queue.sequences) {
            let job = &self.jobs[&sequence.job];
            if job.is_admitted {
                continue;
            }
            sequence.awaits = None;
            let size = self.size(&job.tenant, sequence.chain.prompt_len(), job.max_tokens);
            match size.and_then(|size| Ok(self.cache.renew(&mut sequence.chain).map(|()| size)?)) {
                Ok(size) => self.jobs.get_mut(&sequence.job).expect("a sequence has its job").size = size,
                Err(rejection) => refused.push((sequence.job, rejection)),
            }
        }
        self.queues = queues;
        for (id, rejection) in refused {
            self.end_job(id, Err(rejection.into()));
        }
    }
}

/// As in PEFT, an activated adapter that is never invoked leaves the base model to answer.
fn adapter_start(adapter: &Adapter, prompt: &[Token]) -> Option<usize> {
    match adapter.invocation.as_deref() {
        None | Some([]) => Some(0),
        Some(invocation) => prompt.windows(invocation.len()).rposition(|window| window == invocation),
    }
}
