//! How did a process end?

use memshim_trace::model::{Program, Trace};
use memshim_trace::record::ExitKind;
use rustix::process::Signal;

use super::kill::Kill;

pub const SIGINT: u8 = Signal::INT.as_raw() as u8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Exited(u8),
    /// The process was ended by SIGINT, which is what Ctrl-C sends.
    Interrupted,
    /// The process was killed. The signal is known only if its exit status was seen.
    Killed(Option<u8>),
    /// The process is gone, and nothing says whether it exited or was killed.
    Unknown,
}

impl Ending {
    /// `None` while the program runs, or if the trace stops before its end.
    pub fn of(trace: &Trace, program: &Program) -> Option<Self> {
        let ending = program.ending?;
        Some(match ending.how {
            ExitKind::Exit(code) => Self::Exited(code),
            ExitKind::Signal(SIGINT) => Self::Interrupted,
            ExitKind::Signal(signal) => Self::Killed(Some(signal)),
            ExitKind::Exec => return None,
            // An end without a time means that the recorder died too. Only a SIGKILL to the whole
            // job does that, unless the process was pid 1, whose exit also takes the recorder with
            // it.
            ExitKind::Vanished if ending.at_ns.is_none() && program.identity.pid != 1 => {
                Self::Killed(None)
            }
            ExitKind::Vanished if Kill::examine(trace, program, None).is_likely_for_memory() => {
                Self::Killed(None)
            }
            ExitKind::Vanished => Self::Unknown,
        })
    }
}
