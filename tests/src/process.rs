//! A daemon as the operating system sees it. What it uses is read from Linux's `/proc`.

use std::fs;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions, getrlimit, kill_process, setrlimit, waitid,
};

use crate::{Daemon, eventually};

/// Linux reports processor time in hundredths of a second.
const TICK: Duration = Duration::from_millis(10);

/// Lifts this process's limit on open files, which is usually 1,024.
pub fn allow_many_connections() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

/// The command exits with 1 when its standard error is full and unread, and again when the reader is gone.
pub fn assert_fails_without_stderr(command: &mut Command) {
    let (unread, mut stderr) = UnixStream::pair().unwrap();
    stderr.set_nonblocking(true).unwrap();
    while stderr.write(b"\n").is_ok() {}
    stderr.set_nonblocking(false).unwrap();
    command.stderr(OwnedFd::from(stderr));
    let mut exit_code = || {
        let mut process = command.spawn().unwrap();
        eventually("the process to end", || process.try_wait().unwrap()).code()
    };
    assert_eq!(exit_code(), Some(1));
    drop(unread);
    assert_eq!(exit_code(), Some(1));
}

impl Daemon {
    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
        // On a busy machine, its other threads can answer a request before one of them has taken the signal.
        if signal == Signal::STOP {
            waitid(WaitId::Pid(self.pid()), WaitIdOptions::STOPPED | WaitIdOptions::NOWAIT).unwrap();
        }
    }

    /// From now on, an allocation fails once the daemon has mapped this much more, whether or not it is touched.
    #[cfg(target_os = "linux")]
    pub fn cap_memory(&self, more_mib: u64) {
        let cap = Some((self.status_kib("VmData") << 10) + (more_mib << 20));
        rustix::process::prlimit(Some(self.pid()), Resource::Data, Rlimit { current: cap, maximum: cap }).unwrap();
    }

    #[cfg(target_os = "linux")]
    pub fn cap_open_files(&self, files: u64) {
        let cap = Rlimit { current: Some(files), maximum: Some(files) };
        rustix::process::prlimit(Some(self.pid()), Resource::Nofile, cap).unwrap();
    }

    pub fn resident_kib(&self) -> u64 {
        self.status_kib("VmRSS")
    }

    /// The most that it has been resident in since it started.
    pub fn peak_kib(&self) -> u64 {
        self.status_kib("VmHWM")
    }

    pub fn open_files(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().count()
    }

    /// Of all its threads, in user and system mode.
    pub fn processor_time(&self) -> Duration {
        let stat = self.proc_file("stat");
        let after_name = stat.rsplit_once(") ").unwrap().1.split(' ');
        after_name.skip(11).take(2).map(|ticks| TICK * ticks.parse::<u32>().unwrap()).sum()
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.id().cast_signed()).unwrap()
    }

    fn status_kib(&self, field: &str) -> u64 {
        let status = self.proc_file("status");
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
        value.trim_end_matches("kB").trim().parse().unwrap()
    }

    fn proc_file(&self, name: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{name}", self.id())).unwrap()
    }
}
