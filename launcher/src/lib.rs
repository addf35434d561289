//! Runs a job as a child, so that signals act on it as if it had been run directly.
//!
//! The job stays in the launcher's process group, so it keeps its terminal and gets whatever is
//! sent to the group. A signal that is sent to the launcher alone has to be passed on. Nothing in a
//! signal says which of the two it is, so a third process, the *witness*, joins the group. A signal
//! that reached both the launcher and the witness was sent to all, and the job has it already.

mod arrivals;
mod signals;
mod witness;

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Instant;

use arrivals::{Arrivals, Delivery, Receiver};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, WaitOptions};
use signals::{Inherited, Received, SignalQueue};
use witness::Witness;
pub use witness::serve_if_witness;

/// A job that has ended. Until [`Self::exit_code`], only Ctrl-C can end the launcher.
pub struct Ended {
    pub pid: u32,
    pub status: ExitStatus,
}

/// Runs `command` to its end. The calling process must have no other thread.
pub fn run(command: &mut Command) -> io::Result<Ended> {
    let inherited = Inherited::take_over();
    let queue = SignalQueue::open()?;
    // SAFETY: `restore` makes only system calls, as is required between a fork and an exec.
    unsafe { command.pre_exec(move || inherited.restore()) };
    let job = Pid::from_child(&command.spawn()?);
    // The witness starts after the job, so that no signal can reach the witness and miss the job.
    let witness = Witness::start(command).ok();
    let arrivals = Arrivals::default();
    let mut launcher =
        Launcher { job, queue, witness, arrivals, stop_signal: None, may_stop: false };
    let status = launcher.wait()?;
    launcher.queue.drain();
    drop(launcher);
    inherited.allow_interrupts();
    Ok(Ended { pid: job.as_raw_pid() as u32, status })
}

impl Ended {
    /// The job's exit code, or 128 plus the signal that killed it.
    ///
    /// If that was SIGINT, the launcher dies of it too, since only then does a shell end its loop.
    pub fn exit_code(self) -> u8 {
        if self.status.signal() == Some(libc::SIGINT) {
            signals::act_on(libc::SIGINT);
        }
        self.status.code().or(self.status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
    }
}

struct Launcher {
    job: Pid,
    queue: SignalQueue,
    /// Without a witness, every signal is passed on.
    witness: Option<Witness>,
    arrivals: Arrivals,
    /// The signal that has stopped the job, while it is stopped.
    stop_signal: Option<i32>,
    /// Whether the launcher has received a stop signal too, as from Ctrl-Z. It must not stop
    /// otherwise, because whoever continues only the job would leave the launcher stopped.
    may_stop: bool,
}

impl Launcher {
    fn wait(&mut self) -> io::Result<ExitStatus> {
        loop {
            self.collect();
            for delivery in self.arrivals.settle(Instant::now()) {
                self.deliver(delivery);
            }
            if let Some(status) = self.reap()? {
                return Ok(status);
            }
            // A shell learns that the job has stopped when its own child does.
            if let Some(signal) = self.stop_signal.filter(|_| self.may_stop) {
                self.may_stop = false;
                signals::act_on(signal);
            }
            self.sleep();
        }
    }

    /// Takes the signals of both processes, until neither has more.
    fn collect(&mut self) {
        loop {
            let witnessed = self.witness.as_mut().map(Witness::signals);
            if let Some(Err(_)) = witnessed {
                self.witness = None;
            }
            let witnessed = witnessed.and_then(Result::ok).unwrap_or_default();
            let own = self.queue.drain();
            if witnessed.is_empty() && own.is_empty() {
                return;
            }
            for signal in own.into_iter().filter(|signal| !signal.is_about_a_child()) {
                match signal.number {
                    libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU => self.may_stop = true,
                    libc::SIGCONT => self.may_stop = false,
                    _ => {}
                }
                self.arrivals.add(Receiver::Launcher, signal, Instant::now());
            }
            for signal in witnessed {
                self.arrivals.add(Receiver::Witness, signal, Instant::now());
            }
        }
    }

    fn deliver(&self, delivery: Delivery) {
        let is_from_job = |signal: Received| signal.sender == self.job.as_raw_pid();
        let has_left_group =
            || rustix::process::getpgid(Some(self.job)) != Ok(rustix::process::getpgrp());
        match delivery {
            // The job is signalling its parent. Without the launcher, that would be the launcher's
            // parent.
            Delivery::ToOne(signal) if is_from_job(signal) => {
                rustix::process::getppid().inspect(|parent| signal.send_to(*parent));
            }
            Delivery::ToOne(signal) => signal.send_to(self.job),
            Delivery::ToAll(signal)
                if signal.is_from_a_process() && !is_from_job(signal) && has_left_group() =>
            {
                signal.send_to(self.job);
            }
            Delivery::ToAll(_) => {}
        }
    }

    /// Returns the job's status once it has ended. As pid 1, the launcher has orphans to reap too.
    fn reap(&mut self) -> io::Result<Option<ExitStatus>> {
        let options = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
        while let Some((pid, status)) = rustix::process::wait(options)? {
            if pid == self.job && (status.exited() || status.signaled()) {
                return Ok(Some(ExitStatus::from_raw(status.as_raw())));
            } else if pid == self.job {
                self.stop_signal = status.stopping_signal();
            }
        }
        Ok(None)
    }

    /// Sleeps until either process receives a signal, or an unpaired signal times out.
    fn sleep(&self) {
        let timeout =
            self.arrivals.next_due().map(|due| due.saturating_duration_since(Instant::now()));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut sources = vec![PollFd::new(&self.queue, PollFlags::IN)];
        sources.extend(self.witness.as_ref().map(|witness| PollFd::new(witness, PollFlags::IN)));
        _ = rustix::event::poll(&mut sources, timeout.as_ref());
    }
}
