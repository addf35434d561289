//! The witness: a process in the job's group that reports the signals which it gets.
//!
//! The witness runs this same program, but its command line looks like the job's and unlike the
//! launcher's. A tool that picks processes by name thus signals the witness only together with the
//! job: `pkill -f train.py` finds all three, and `pkill memanalyze` only the launcher.

use std::ffi::{CStr, OsStr, OsString};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use crate::signals::{Received, SignalQueue};

/// The first argument of a witness.
const FLAG: &str = "--witness-signals-for";

/// A witness that takes longer to answer has been stopped, and the launcher goes on without it.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// The witness writes a line for each signal, and answers each byte that it reads with an empty
/// line.
pub struct Witness {
    process: Child,
    socket: BufReader<UnixStream>,
}

impl Witness {
    /// The caller must have blocked all signals, and the witness inherits that mask.
    pub fn start(job: &Command) -> io::Result<Self> {
        let (socket, other_end) = UnixStream::pair()?;
        socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        let this_program = Path::new("/proc").join(std::fs::read_link("/proc/self")?).join("exe");
        // The witness is started through the dynamic loader, so that `pidof memanalyze` does not
        // find it.
        let mut command = Command::new(loader().ok_or(io::ErrorKind::NotFound)?);
        command.arg(this_program).arg(FLAG).arg(job.get_program()).args(job.get_args());
        command.env_remove("LD_PRELOAD").stdout(Stdio::null()).stderr(Stdio::null());
        let process = command.stdin(OwnedFd::from(other_end)).spawn()?;
        Ok(Self { process, socket: BufReader::new(socket) })
    }

    /// The signals that the witness has received since the last call.
    pub fn signals(&mut self) -> io::Result<Vec<Received>> {
        self.socket.get_mut().write_all(b"?")?;
        let mut signals = Vec::new();
        loop {
            let mut line = String::new();
            self.socket.read_line(&mut line)?;
            let numbers: Vec<i64> = line.split_whitespace().flat_map(str::parse).collect();
            match numbers[..] {
                [number, code, sender, value] => signals.push(Received {
                    number: number as i32,
                    code: code as i32,
                    sender: sender as i32,
                    value: value as u64,
                }),
                // A line that is already in our buffer would not wake the launcher's `poll`, so ask
                // again.
                [] if line == "\n" && !self.socket.buffer().is_empty() => {
                    self.socket.get_mut().write_all(b"?")?;
                }
                [] if line == "\n" => return Ok(signals),
                _ => return Err(io::ErrorKind::UnexpectedEof.into()),
            }
        }
    }
}

impl AsFd for Witness {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.get_ref().as_fd()
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        // If it has died by itself, the launcher has reaped it and its pid is no longer ours.
        if matches!(self.process.try_wait(), Ok(None)) {
            _ = self.process.kill();
            _ = self.process.wait();
        }
    }
}

/// The path of the dynamic loader that has loaded this program.
fn loader() -> Option<OsString> {
    // SAFETY: `dladdr` takes any address. After a success the name is a C string of the loader's.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let is_found = libc::dladdr(libc::getauxval(libc::AT_BASE) as *const _, &mut info) != 0;
        is_found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

/// Call it first in `main`. In a witness it does not return.
pub fn serve_if_witness() {
    if std::env::args_os().nth(1).is_some_and(|argument| argument == FLAG) {
        _ = rustix::thread::set_name(c"memshim-signals");
        // `serve` returns only when the launcher has gone.
        _ = serve();
        std::process::exit(0);
    }
}

fn serve() -> io::Result<()> {
    let queue = SignalQueue::open()?;
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    loop {
        let mut sources = [PollFd::new(&socket, PollFlags::IN), PollFd::new(&queue, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut sources, None))?;
        let is_asked = !sources[0].revents().is_empty();
        let mut answer = String::new();
        for Received { number, code, sender, value } in queue.drain() {
            answer += &format!("{number} {code} {sender} {}\n", value as i64);
        }
        if is_asked {
            socket.read_exact(&mut [0])?;
            answer.push('\n');
        }
        socket.write_all(answer.as_bytes())?;
    }
}
