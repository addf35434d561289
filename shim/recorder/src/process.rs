//! Processes, as /proc shows them.
//!
//! Hooks call into this, so reading a process allocates nothing and makes only raw system calls,
//! which leave `errno` alone and are no cancellation points.

use std::fmt::Display;
use std::io::{self, Write};
use std::ops::Range;

use memshim_trace::resident::{Sample, Shares};
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

/// Names a process even after its pid has been reused. The pid is the one in /proc, which in a
/// nested namespace need not be what `getpid` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessKey {
    pub pid: u32,
    pub start_ticks: u64,
}

impl ProcessKey {
    pub fn own() -> io::Result<Self> {
        Stat::read("self").map(|stat| stat.key)
    }

    pub fn is_alive(self) -> bool {
        match Stat::read(self.pid) {
            Ok(stat) => stat.key == self && !stat.ended,
            // A process that has made itself unreadable is still there.
            Err(error) => error.kind() == io::ErrorKind::PermissionDenied,
        }
    }

    /// The CPU time that the process has used, which tells a busy process from a stuck one.
    pub fn cpu_ticks(self) -> Option<u64> {
        let stat = Stat::read(self.pid).ok()?;
        (stat.key == self && !stat.ended).then_some(stat.cpu_ticks)
    }
}

/// Where this process's command line lies in its memory.
pub fn own_arguments() -> io::Result<Range<usize>> {
    Stat::read("self").map(|stat| stat.arguments)
}

/// Differs between machines, and between boots of one. Empty where the kernel does not say.
pub fn boot_id() -> Vec<u8> {
    std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

pub fn own_peak_rss_bytes() -> Option<u64> {
    field(read("self", "status", &mut [0; 4096]).ok()?, "VmHWM:")
}

/// It takes microseconds. The time is left for the caller to fill in.
pub fn quick_sample(pid: u32) -> Option<Sample> {
    let mut buffer = [0; 4096];
    let status = read(pid, "status", &mut buffer).ok()?;
    Some(Sample {
        at_ns: 0,
        rss_bytes: field(status, "VmRSS:")?,
        anonymous_bytes: field(status, "RssAnon:")?,
        shares: None,
    })
}

/// It takes some milliseconds for each gigabyte.
pub fn full_sample(process: impl Display) -> Option<Sample> {
    let mut buffer = [0; 2048];
    let rollup = read(process, "smaps_rollup", &mut buffer).ok()?;
    let [rss, anonymous, pss, clean, dirty] =
        ["Rss:", "Anonymous:", "Pss:", "Private_Clean:", "Private_Dirty:"]
            .map(|name| field(rollup, name));
    let shares =
        Some(Shares { pss_bytes: pss?, private_bytes: clean? + dirty?, dirty_bytes: dirty? });
    Some(Sample { at_ns: 0, rss_bytes: rss?, anonymous_bytes: anonymous?, shares })
}

/// The number on the line that begins with the word `name`. One in "kB" is turned into bytes.
pub fn field(text: &[u8], name: &str) -> Option<u64> {
    text.split(|&byte| byte == b'\n').find_map(|line| {
        let mut words = std::str::from_utf8(line).ok()?.split_whitespace();
        (words.next()? == name).then_some(())?;
        let number = words.next()?.parse::<u64>().ok()?;
        number.checked_mul(if words.next() == Some("kB") { 1024 } else { 1 })
    })
}

fn read<'a>(process: impl Display, file: &str, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
    let mut path = io::Cursor::new([0; 40]);
    write!(path, "/proc/{process}/{file}")?;
    let path = &path.get_ref()[..path.position() as usize];
    let file = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let length = rustix::io::read(file, &mut *buffer)?;
    Ok(&buffer[..length])
}

struct Stat {
    key: ProcessKey,
    ended: bool,
    cpu_ticks: u64,
    arguments: Range<usize>,
}

impl Stat {
    fn read(process: impl Display) -> io::Result<Self> {
        Self::parse(read(process, "stat", &mut [0; 1200])?).ok_or(io::ErrorKind::InvalidData.into())
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let pid = line.split(|&byte| byte == b' ').next()?;
        // The name in brackets can hold anything, brackets too.
        let fields = std::str::from_utf8(line.rsplit(|&byte| byte == b')').next()?).ok()?;
        // Numbered as in proc_pid_stat(5).
        let field = |number: usize| fields.split_whitespace().nth(number - 3);
        let number = |number| field(number)?.parse::<u64>().ok();
        Some(Self {
            key: ProcessKey {
                pid: std::str::from_utf8(pid).ok()?.parse().ok()?,
                start_ticks: number(22)?,
            },
            // A main thread that has called pthread_exit is a zombie while the others work on.
            ended: matches!(field(3)?, "Z" | "X") && number(20)? <= 1,
            cpu_ticks: number(14)? + number(15)?,
            arguments: number(48).unwrap_or(0) as usize..number(49).unwrap_or(0) as usize,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_pid_is_another_process() {
        let own = ProcessKey::own().unwrap();
        assert!(own.is_alive());
        assert!(!ProcessKey { start_ticks: own.start_ticks + 1, ..own }.is_alive());
    }

    #[test]
    fn a_name_with_brackets_and_spaces_shifts_no_field() {
        let stat =
            Stat::parse(b"7 (a) Z (b) S 1 1 1 0 0 0 0 0 0 0 30 4 0 0 20 0 1 0 555 0").unwrap();
        assert_eq!(stat.key, ProcessKey { pid: 7, start_ticks: 555 });
        assert_eq!((stat.ended, stat.cpu_ticks), (false, 34));
    }
}
