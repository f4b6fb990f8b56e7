//! The soak's two replicas, and what is done to them.

use std::net::TcpListener;
use std::path::Path;
use std::sync::{Arc, Mutex};

use serde_json::json;

use super::policy::{GUARANTEED_BLOCKS, Policy, SLEEPER};
use crate::{Daemon, Signal, eventually, prompt};

/// The kinds of upheaval.
pub const ROUND: u64 = 8;

/// What clients may know of the upheavals. A count is odd while one is under way.
#[derive(Clone, Default)]
pub struct Situation {
    pub steady_address: String,
    /// `None` while that replica is being replaced.
    pub mortal_address: Option<String>,
    pub replacements: u64,
    pub kills: u64,
    pub adapter_loads: u64,
    pub is_retuned: bool,
    pub is_over: bool,
}

/// Stops the clients when it is dropped, so also when a check fails.
pub struct Ending<'a>(pub &'a Mutex<Situation>);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.lock().unwrap().is_over = true;
    }
}

pub struct Fleet<'a> {
    /// Is never stopped, so that a leak has the whole run to show.
    pub steady: Daemon,
    pub mortal: Daemon,
    pub policy: Policy,
    program: &'a Path,
    situation: Arc<Mutex<Situation>>,
    /// A daemon takes peers only if it is given an address to try.
    _nobody: TcpListener,
}

impl<'a> Fleet<'a> {
    pub fn start(program: &'a Path, mut policy: Policy) -> Self {
        policy.prepare_for_replicas();
        let nobody = TcpListener::bind("127.0.0.1:0").unwrap();
        let steady = replica(program, &policy, &nobody.local_addr().unwrap().to_string());
        steady.tenant(SLEEPER).complete(&prompt(0, GUARANTEED_BLOCKS as u32 * 16 - 1), json!({}));
        let mortal = replica(program, &policy, &steady.admin_address);
        let (steady_address, mortal_address) = (steady.address.clone(), Some(mortal.address.clone()));
        let situation = Arc::new(Mutex::new(Situation { steady_address, mortal_address, ..Situation::default() }));
        Self { steady, mortal, policy, program, situation, _nobody: nobody }
    }

    pub fn situation(&self) -> Arc<Mutex<Situation>> {
        self.situation.clone()
    }

    pub fn replicas(&self) -> [&Daemon; 2] {
        [&self.steady, &self.mortal]
    }

    pub fn disturb(&mut self, number: u64) {
        let round = number / ROUND;
        match number % ROUND {
            0 => self.edit(|policy| policy.change_limit(round)),
            1 => self.load_adapter(number, round % 2 == 1),
            2 => self.replace_mortal(Signal::KILL),
            3 => self.edit(|policy| policy.change_salt(round)),
            4 => self.load_adapter(number, round % 2 != 1),
            5 => self.edit(|policy| policy.change_ttl(round)),
            6 => self.replace_mortal(Signal::TERM),
            _ => self.edit(|policy| policy.change_shared_prefix(round)),
        }
    }

    /// The replicas disagree for a moment, as pods do.
    pub fn edit(&mut self, change: impl FnOnce(&mut Policy)) {
        change(&mut self.policy);
        for replica in self.replicas() {
            replica.edit(&self.policy.manifests);
            assert_eq!(replica.cache()["policy_error"], json!(null));
        }
    }

    /// In each round the content stays once, and is replaced once.
    fn load_adapter(&mut self, number: u64, is_retuned: bool) {
        self.tell(|now| now.adapter_loads += 1);
        self.edit(|policy| policy.load_adapter(number + 2, is_retuned));
        self.tell(|now| (now.adapter_loads, now.is_retuned) = (now.adapter_loads + 1, is_retuned));
    }

    fn replace_mortal(&mut self, signal: Signal) {
        let kills = u64::from(signal == Signal::KILL);
        let count = |now: &mut Situation| (now.replacements, now.kills) = (now.replacements + 1, now.kills + kills);
        self.tell(|now| {
            count(now);
            now.mortal_address = None;
        });
        self.mortal.signal(signal);
        let (status, log) = (self.mortal.wait(), self.mortal.log());
        assert!(status.success() == (signal == Signal::TERM) && !log.contains("panicked"), "{status}: {log}");
        self.tell(count);
        self.mortal = replica(self.program, &self.policy, &self.steady.admin_address);
        let has_peer = |replica: &&Daemon| replica.metric("kvlodge_peers", &[]) == 1.0;
        eventually("the replicas to meet", || self.replicas().iter().all(has_peer).then_some(()));
        self.tell(|now| now.mortal_address = Some(self.mortal.address.clone()));
    }

    fn tell(&self, change: impl FnOnce(&mut Situation)) {
        change(&mut self.situation.lock().unwrap());
    }
}

fn replica(program: &Path, policy: &Policy, peer: &str) -> Daemon {
    Daemon::start_with(program, &policy.manifests, &["--threads", "1", "--peers", peer])
}
