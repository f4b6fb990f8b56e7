//! How many conversations a full pool can resume, with sliding windows and with a recurrent state.

use std::time::Duration;

use kvlodge_backend::{States, Token, Window};
use kvlodge_cache::{Cache, CacheConfig, Chain, Content, Eviction, Hints, Policy, Retention, Tenant, Terms};

const STEP_TOKENS: usize = 512;
const ANSWER_TOKENS: usize = 200;
const HEADER_TOKENS: usize = 3;

#[derive(Clone, Default)]
struct Conversation {
    tokens: Vec<Token>,
    turn_starts: Vec<usize>,
    hints: Hints,
}

struct Replica {
    cache: Cache,
    now: Duration,
    last_token: Token,
}

impl Replica {
    fn new(blocks: usize, states: States) -> Self {
        let config = CacheConfig {
            blocks,
            block_size: 16,
            max_context: usize::MAX,
            pressure_window: Duration::from_secs(300),
            eviction: Eviction::Learned,
            explains_misses: false,
        };
        let mut cache = Cache::new(config).with_states(states, STEP_TOKENS);
        let terms = Terms { salt: [0; 32], guaranteed_blocks: 0, limit_blocks: blocks, ttl: None };
        cache.set_policy(Policy { tenants: vec![("a".into(), terms)], ..Policy::default() }).unwrap();
        Self { cache, now: Duration::ZERO, last_token: 0 }
    }

    fn new_text(&mut self, tokens: usize) -> Vec<Token> {
        let first = self.last_token + 1;
        self.last_token += tokens as Token;
        (first..=self.last_token).collect()
    }

    fn open(&mut self, conversation: &Conversation) -> Chain {
        let content = Content { tokens: conversation.tokens.clone(), ..Content::default() };
        let mut chain = self.cache.open(&Tenant::Listed("a".into()), None, content).unwrap();
        chain.set_turn_starts(conversation.turn_starts.clone());
        chain.set_hints(&conversation.hints);
        chain
    }

    /// Adds a question and its answer, of so many tokens together. Returns the tokens that were reused.
    fn take_turn(&mut self, conversation: &mut Conversation, tokens: usize) -> usize {
        self.now += Duration::from_secs(1);
        self.cache.advance(self.now);
        for len in [tokens - ANSWER_TOKENS - HEADER_TOKENS, HEADER_TOKENS] {
            conversation.turn_starts.push(conversation.tokens.len());
            conversation.tokens.extend(self.new_text(len));
        }
        let mut chain = self.open(conversation);
        let found = self.cache.find(&chain, chain.prompt_len() - 1);
        let reused = found.tokens();
        let (mut lease, _) = self.cache.reserve(&chain, found).unwrap();
        for token in self.new_text(ANSWER_TOKENS) {
            chain.push(token);
        }
        let len = chain.tokens().len();
        while lease.computed() < len {
            let end = len.min(lease.computed() + STEP_TOKENS);
            self.cache.grow(&chain, &mut lease, len).unwrap();
            self.cache.take_blocks(&chain, &mut lease, end);
            self.cache.prepare_run(&chain, &mut lease, end);
            self.cache.commit(&chain, &mut lease, end);
        }
        conversation.tokens = chain.tokens().to_vec();
        self.cache.release(&chain, lease);
        self.cache.close(chain);
        reused
    }

    fn can_resume(&mut self, conversation: &Conversation) -> bool {
        let chain = self.open(conversation);
        let resumed = self.cache.find(&chain, chain.prompt_len()).tokens();
        self.cache.close(chain);
        resumed == conversation.tokens.len()
    }
}

/// How many of 24 conversations of 16,000 tokens can go on, once all have been held one after another.
fn resumable(blocks: usize, states: States, turns: usize) -> usize {
    let mut replica = Replica::new(blocks, states);
    let mut conversations = vec![Conversation::default(); 24];
    for conversation in &mut conversations {
        for _ in 0..turns {
            replica.take_turn(conversation, 16_000 / turns);
        }
    }
    conversations.iter().filter(|conversation| replica.can_resume(conversation)).count()
}

#[test]
fn windows_let_a_pool_hold_three_and_a_half_times_the_conversations() {
    let five_to_one = States { state_blocks: 0, window: Some(Window { tokens: 512, blocks: 5 }) };
    for turns in [1, 8] {
        // A block with all six layers is six times the size.
        let without = resumable(4000, States::default(), turns);
        let with = resumable(6 * 4000, five_to_one, turns);
        assert!(2 * with >= 7 * without.max(4), "{with} conversations against {without}, in {turns} turns");
    }
}

/// The share of prompt tokens that is reused once eviction has seen some, if each next turn drops the last answer or
/// does not. The pool has room for every conversation with one snapshot, but not with two.
fn reuse_with_one_snapshot_each(rewrites_answers: bool) -> f64 {
    const TURNS: usize = 6;
    let mut replica = Replica::new(20 * 250, States { state_blocks: 100, window: None });
    let mut conversations = vec![Conversation::default(); 20];
    let mut reused = 0;
    let mut reusable = 0;
    for round in 0..60 {
        for (index, conversation) in conversations.iter_mut().enumerate() {
            if (round + index) % TURNS == 0 {
                *conversation = Conversation::default();
            }
            if let Some(answer_start) = conversation.turn_starts.last().filter(|_| rewrites_answers) {
                conversation.tokens.truncate(*answer_start);
                conversation.tokens.extend(replica.new_text(ANSWER_TOKENS));
            }
            let common = conversation.tokens.len().saturating_sub(if rewrites_answers { ANSWER_TOKENS } else { 0 });
            let hit = replica.take_turn(conversation, 400);
            if round >= 30 {
                reused += hit;
                reusable += common;
            }
        }
    }
    reused as f64 / reusable as f64
}

#[test]
fn eviction_learns_which_snapshot_the_next_turn_needs() {
    let shares = [false, true].map(reuse_with_one_snapshot_each);
    assert!(shares.iter().all(|share| *share > 0.99), "{shares:?}");
}

#[test]
fn pressure_counts_one_snapshot_for_each_conversation() {
    let mut replica = Replica::new(1000, States { state_blocks: 100, window: None });
    let mut conversations = vec![Conversation::default(); 10];
    for _ in 0..4 {
        for conversation in &mut conversations {
            replica.take_turn(conversation, 320);
        }
    }
    // Their tokens come to between 200 and 800 blocks, and their snapshots to 1,000.
    let pressure = replica.cache.report().pressure;
    assert!((1.2..1.8).contains(&pressure), "{pressure}");
}

#[test]
fn a_marked_snapshot_outlasts_unmarked_requests_that_use_it_or_want_its_room() {
    let mut replica = Replica::new(400, States { state_blocks: 100, window: None });
    // It ends within a block.
    let system = Conversation { tokens: replica.new_text(1000), turn_starts: vec![0], ..Conversation::default() };
    let retentions = vec![Retention { tokens: 1000, duration: Duration::from_secs(3600) }];
    replica.take_turn(&mut Conversation { hints: Hints { retentions, key: None }, ..system.clone() }, 300);
    assert_eq!(replica.take_turn(&mut system.clone(), 300), 1000);
    for _ in 0..100 {
        replica.take_turn(&mut Conversation::default(), 2000);
    }
    assert_eq!(replica.take_turn(&mut system.clone(), 300), 1000);
}

#[test]
fn a_snapshot_that_is_handed_over_to_a_replica_that_has_it_still_expires() {
    let mut replica = Replica::new(1000, States { state_blocks: 100, window: None });
    let terms = Terms { salt: [0; 32], guaranteed_blocks: 0, limit_blocks: 1000, ttl: Some(Duration::from_secs(600)) };
    replica.cache.set_policy(Policy { tenants: vec![("a".into(), terms)], ..Policy::default() }).unwrap();
    replica.cache.start_events();
    let mut conversation = Conversation::default();
    replica.take_turn(&mut conversation, 300);

    replica.cache.advance(Duration::from_secs(540));
    let handovers = replica.cache.handover_chains(1000);
    assert!(handovers.iter().any(|handover| handover.content.tokens == conversation.tokens));
    for handover in handovers {
        let chain = replica.cache.open_handover(handover).unwrap();
        let found = replica.cache.find(&chain, chain.prompt_len());
        let (lease, _) = replica.cache.reserve(&chain, found).unwrap();
        replica.cache.release(&chain, lease);
        replica.cache.close(chain);
    }
    assert!(replica.can_resume(&conversation));
    replica.cache.advance(Duration::from_secs(610));
    assert!(!replica.can_resume(&conversation));
}
