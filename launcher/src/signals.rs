//! Receives and sends signals, and keeps the state that the job is to inherit.

use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::null;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Pid;

/// Rust's runtime ignores SIGPIPE before `main`, so only a constructor sees the inherited setting.
static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

#[ctor::ctor(unsafe)]
fn remember_sigpipe() {
    SIGPIPE_WAS_IGNORED.store(is_ignored(libc::SIGPIPE), Ordering::Relaxed);
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid action, and the call only writes to it.
    unsafe {
        let mut action: libc::sigaction = zeroed();
        libc::sigaction(signal, null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

fn set_ignored(signal: i32, is_ignored: bool) {
    // SAFETY: neither disposition runs any code.
    unsafe { libc::signal(signal, if is_ignored { libc::SIG_IGN } else { libc::SIG_DFL }) };
}

/// The set of one signal, or of all.
fn set_of(signal: Option<i32>) -> libc::sigset_t {
    // SAFETY: all zeros is the empty set, and both functions only write to it.
    unsafe {
        let mut set = zeroed();
        match signal {
            Some(signal) => libc::sigaddset(&mut set, signal),
            None => libc::sigfillset(&mut set),
        };
        set
    }
}

/// Changes the mask of blocked signals, and returns the one before.
fn change_mask(how: i32, set: &libc::sigset_t) -> libc::sigset_t {
    // SAFETY: all zeros is a valid set, and the call reads one set and writes the other.
    unsafe {
        let mut before = zeroed();
        libc::pthread_sigmask(how, set, &mut before);
        before
    }
}

/// Takes the default action of `signal`, which may end or stop this process.
pub fn act_on(signal: i32) {
    set_ignored(signal, false);
    // SAFETY: raising a signal has no preconditions.
    unsafe { libc::raise(signal) };
    let before = change_mask(libc::SIG_UNBLOCK, &set_of(Some(signal)));
    change_mask(libc::SIG_SETMASK, &before);
}

/// The inherited signal state that the launcher changes for itself, and restores for the job.
#[derive(Clone, Copy)]
pub struct Inherited {
    mask: libc::sigset_t,
    ignores_children: bool,
}

impl Inherited {
    /// Blocks all signals, so that they wait in a [`SignalQueue`].
    pub fn take_over() -> Self {
        let mask = change_mask(libc::SIG_BLOCK, &set_of(None));
        let ignores_children = is_ignored(libc::SIGCHLD);
        // While SIGCHLD is ignored, the kernel throws the job's status away.
        set_ignored(libc::SIGCHLD, false);
        Self { mask, ignores_children }
    }

    /// Call it in the job, before its exec.
    pub fn restore(&self) -> io::Result<()> {
        set_ignored(libc::SIGPIPE, SIGPIPE_WAS_IGNORED.load(Ordering::Relaxed));
        set_ignored(libc::SIGCHLD, self.ignores_children);
        change_mask(libc::SIG_SETMASK, &self.mask);
        Ok(())
    }

    /// Lets Ctrl-C act on the launcher as it did at the start.
    pub fn allow_interrupts(&self) {
        // SAFETY: the set is one that libc has filled in.
        if unsafe { libc::sigismember(&self.mask, libc::SIGINT) } == 0 {
            change_mask(libc::SIG_UNBLOCK, &set_of(Some(libc::SIGINT)));
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Received {
    pub number: i32,
    /// How it was sent: an `SI_` constant, or one of the signal's own.
    pub code: i32,
    /// The sender's pid, or 0 for the kernel.
    pub sender: i32,
    /// What `sigqueue` has sent with it.
    pub value: u64,
}

impl Received {
    /// Whether several of its kind can be pending at once.
    pub fn is_queued(self) -> bool {
        self.number >= libc::SIGRTMIN()
    }

    pub fn is_from_a_process(self) -> bool {
        self.code <= libc::SI_USER
    }

    pub fn is_about_a_child(self) -> bool {
        self.number == libc::SIGCHLD && !self.is_from_a_process()
    }

    pub fn send_to(self, process: Pid) {
        let (pid, value) = (process.as_raw_pid(), libc::sigval { sival_ptr: self.value as *mut _ });
        // SAFETY: sending a signal has no preconditions.
        unsafe {
            if self.code == libc::SI_QUEUE {
                libc::sigqueue(pid, self.number, value)
            } else {
                libc::kill(pid, self.number)
            }
        };
    }
}

/// The blocked signals of this process, as a descriptor.
pub struct SignalQueue(OwnedFd);

impl SignalQueue {
    pub fn open() -> io::Result<Self> {
        // SAFETY: the set is valid, and a descriptor that the call returns is ours alone.
        unsafe {
            match libc::signalfd(-1, &set_of(None), libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                -1 => Err(io::Error::last_os_error()),
                descriptor => Ok(Self(OwnedFd::from_raw_fd(descriptor))),
            }
        }
    }

    /// Takes all pending signals.
    pub fn drain(&self) -> Vec<Received> {
        std::iter::from_fn(|| self.next()).collect()
    }

    fn next(&self) -> Option<Received> {
        let mut info = MaybeUninit::<libc::signalfd_siginfo>::uninit();
        // SAFETY: the kernel writes either the whole structure or nothing.
        let info = unsafe {
            let length =
                libc::read(self.0.as_raw_fd(), info.as_mut_ptr().cast(), size_of_val(&info));
            (length > 0).then(|| info.assume_init())?
        };
        let (number, sender) = (info.ssi_signo as i32, info.ssi_pid as i32);
        Some(Received { number, code: info.ssi_code, sender, value: info.ssi_ptr })
    }
}

impl AsFd for SignalQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
