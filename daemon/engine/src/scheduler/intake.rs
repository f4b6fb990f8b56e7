//! Taking a request, or saying at once why not.

use kvlodge_backend::Token;
use kvlodge_cache::{Chain, Content, LargestRequest, PrefixLookup, Refusal, Tenant, TenantReport};

use super::job::{Job, JobId, Kind, Sequence};
use super::{Event, Scheduler};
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

    pub fn tenant_report(&self, tenant: &Tenant) -> Option<TenantReport> {
        self.cache.tenant_report(tenant)
    }

    pub fn submit(&mut self, mut request: Request, elsewhere: Elsewhere) -> Result<(), Rejection> {
        let (mut chain, size) = self.open(&request)?;
        chain.set_turn_starts(request.turn_starts.clone());
        let choices = request.choices.len().max(1);
        let mut job = Job {
            media: std::mem::take(&mut request.media),
            max_tokens: request.max_tokens,
            scores_prompt: request.prompt_logprobs.is_some(),
            later_choices: choices - 1,
            open_choices: choices,
            elsewhere,
            ..Job::new(Kind::Request, request.tenant.clone(), chain.account(), size, self.now)
        };
        if let Some(start) = adapter_start(&request) {
            job.adapter = request.adapter.take();
            job.adapter_from = start;
        }
        let id = self.enqueue(job, chain)?;
        self.events.push((id, Event::Submitted(Box::new(request))));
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
        let digest = request.adapter.as_ref().map(|adapter| adapter.digest);
        let content = Content {
            tokens: request.prompt.clone(),
            adapter: adapter_start(request).zip(digest),
            images: request.media.iter().map(|media| (media.start..media.start + media.len, media.identity)).collect(),
        };
        let mut chain = self.cache.open(&request.tenant, request.cache_salt.as_deref(), content)?;
        self.cache.set_arrival(&mut chain, request.arrived);
        chain.set_hints(&request.hints);
        Ok((chain, size))
    }

    pub(super) fn check_vocabulary<'a>(&self, tokens: impl IntoIterator<Item = &'a Token>) -> Result<(), Rejection> {
        let vocabulary = self.shape.vocabulary;
        let unknown = tokens.into_iter().find(|token| **token as usize >= vocabulary);
        unknown.map_or(Ok(()), |&token| Err(Rejection::UnknownToken { token, vocabulary }))
    }

    fn enqueue(&mut self, job: Job, chain: Chain) -> Result<JobId, Rejection> {
        let id = self.next_serial();
        let mut sequence = Sequence::new(id, 0, chain);
        sequence.remaining = self.remaining(&job, &sequence);
        self.expect_arrival(&sequence.chain);
        let queue = self.queues.entry(job.account).or_default();
        if queue.unadmitted >= MAX_WAITING {
            self.cache.close(sequence.chain);
            return Err(Rejection::QueueFull { limit: MAX_WAITING });
        }
        queue.insert(sequence);
        queue.unadmitted += 1;
        self.jobs.insert(id, job);
        Ok(id)
    }

    fn size(&self, tenant: &Tenant, prompt: usize, max_tokens: Option<usize>) -> Result<usize, Rejection> {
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
        let mut refused = Vec::new();
        for queue in queues.values_mut() {
            queue.forget_needs();
            let unadmitted = queue.iter().filter(|sequence| !self.jobs[&sequence.job].is_admitted);
            for key @ (id, _) in unadmitted.map(Sequence::key).collect::<Vec<_>>() {
                let renewal = queue.update(key, |sequence| self.renew(sequence));
                refused.extend(renewal.err().map(|rejection| (id, rejection)));
            }
        }
        self.queues = queues;
        for (id, rejection) in refused {
            self.end_job(id, Err(rejection.into()));
        }
    }

    fn renew(&mut self, sequence: &mut Sequence) -> Result<(), Rejection> {
        sequence.awaits = None;
        let job = &self.jobs[&sequence.job];
        let size = self.size(&job.tenant, sequence.chain.prompt_len(), job.max_tokens)?;
        self.cache.renew(&mut sequence.chain)?;
        self.jobs.get_mut(&sequence.job).expect("a sequence has its job").size = size;
        Ok(())
    }
}

/// As in PEFT, an activated adapter that is never invoked leaves the base model to answer.
fn adapter_start(request: &Request) -> Option<usize> {
    match request.adapter.as_ref()?.invocation.as_deref() {
        None | Some([]) => Some(0),
        Some(invocation) => request.prompt.windows(invocation.len()).rposition(|window| window == invocation),
    }
}
