//! A fault in the engine never leaves a process that looks healthy.

use std::process::Command;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use kvlodge_backend::{Backend, BackendError, BlockId, LogitSink, Run, Shape, Token};
use kvlodge_cache::{Policy, Tenant, Terms, Traveller};
use kvlodge_engine::{
    Admission, Config, Elsewhere, Engine, Failure, Finish, Flow, Listener, Offer, Rejection, Request, Sampling, Score,
    Supplier, Tier, Wanted,
};

const IS_CHILD: &str = "KVLODGE_TEST_IS_CHILD";
const PATIENCE: Duration = Duration::from_secs(60);

#[test]
fn a_panic_in_a_step_ends_the_process() {
    ends_the_process("a_panic_in_a_step_ends_the_process", || {
        let engine = engine(|| panic!("on purpose"));
        _ = submit(&engine).unwrap().recv_timeout(PATIENCE);
    });
}

#[test]
fn a_panic_in_the_scheduler_on_another_thread_ends_the_process() {
    ends_the_process("a_panic_in_the_scheduler_on_another_thread_ends_the_process", || {
        let engine = engine(|| Ok(()));
        engine.spill_to(std::sync::Arc::new(PanickingTier));
        _ = std::thread::spawn(move || engine.set_policy(Policy::default())).join();
    });
}

#[test]
fn a_failed_back_end_fails_its_requests_and_the_probe() {
    let engine = engine(|| Err(BackendError("on purpose".into())));
    assert!(engine.is_healthy());
    assert_eq!(submit(&engine).unwrap().recv_timeout(PATIENCE).unwrap(), Err(Rejection::Broken.into()));
    assert!(!engine.is_healthy());
    assert_eq!(submit(&engine).unwrap_err(), Rejection::Broken);
}

#[test]
fn a_device_that_is_lost_while_idle_fails_the_probe() {
    let config = Config { max_context: 64, step_tokens: 64, pressure_window: Duration::from_secs(300) };
    let engine = Engine::start(Box::new(Faulty(|| Ok(()), || Err(BackendError("lost".into())))), config).unwrap();
    kvlodge_tests::eventually("the probe to fail", || (!engine.is_healthy()).then_some(()));
}

/// Runs the test again in a process of its own, which must not live to report a result.
fn ends_the_process(test: &str, fault: fn()) {
    if std::env::var_os(IS_CHILD).is_some() {
        return fault();
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output = child.args([test, "--exact", "--nocapture"]).env(IS_CHILD, "1").output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(printed.contains("on purpose") && !printed.contains("test result"), "{printed}");
    assert_eq!(output.status.code(), Some(101));
}

fn engine(forward: fn() -> Result<(), BackendError>) -> Engine {
    let config = Config { max_context: 64, step_tokens: 64, pressure_window: Duration::from_secs(300) };
    let engine = Engine::start(Box::new(Faulty(forward, || Ok(()))), config).unwrap();
    let terms = Terms { salt: [0; 32], guaranteed_blocks: 0, limit_blocks: 4, ttl: None };
    engine.set_policy(Policy { unlisted: Some(terms), ..Policy::default() }).unwrap();
    engine
}

fn submit(engine: &Engine) -> Result<Receiver<Result<(), Failure>>, Rejection> {
    let (sender, outcome) = channel();
    let request = Request {
        tenant: Tenant::Unlisted("anyone".into()),
        cache_salt: None,
        prompt: vec![0],
        adapter: None,
        media: Vec::new(),
        max_tokens: Some(1),
        sampling: Sampling::default(),
        stop_tokens: Vec::new(),
        logprobs: None,
        prompt_logprobs: None,
        choices: vec![None],
        listener: Box::new(Outcome(sender)),
    };
    engine.submit(request, Elsewhere::default()).map(|()| outcome)
}

/// What its work gives, and what its probe does.
struct Faulty(fn() -> Result<(), BackendError>, fn() -> Result<(), BackendError>);

impl Backend for Faulty {
    fn shape(&self) -> Shape {
        Shape { vocabulary: 2, blocks: 4, block_size: 16 }
    }

    fn probe(&mut self) -> Result<(), BackendError> {
        self.1()
    }

    fn copy(&mut self, _: BlockId, _: BlockId, _: usize) -> Result<(), BackendError> {
        self.0()
    }

    fn export(&self, _: BlockId) -> Result<Vec<u8>, BackendError> {
        self.0().map(|()| Vec::new())
    }

    fn import(&mut self, _: BlockId, _: &[u8]) -> Result<(), BackendError> {
        self.0()
    }

    fn forward(&mut self, _: &[Run], _: &mut LogitSink) -> Result<(), BackendError> {
        self.0()
    }
}

struct PanickingTier;

impl Supplier for PanickingTier {
    fn offer(&self, _: &Wanted) -> Option<Offer> {
        None
    }
}

impl Tier for PanickingTier {
    fn set_policy(&self, _: &Policy) {
        panic!("on purpose");
    }

    fn has_room(&self) -> bool {
        false
    }

    fn store(&self, _: Traveller, _: Vec<u8>) {}
}

struct Outcome(Sender<Result<(), Failure>>);

impl Listener for Outcome {
    fn admitted(&mut self, _: Admission) {}

    fn prompt_score(&mut self, _: Token, _: Score) {}

    fn token(&mut self, _: usize, _: Token, _: Option<Score>) -> Flow {
        Flow::Continue
    }

    fn choice_finished(&mut self, _: usize, _: Finish) {}

    fn finished(&mut self, outcome: Result<(), Failure>) {
        _ = self.0.send(outcome);
    }

    fn is_gone(&self) -> bool {
        false
    }
}
