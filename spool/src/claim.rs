//! Takes a name for a new trace without harming an older one.
//!
//! A recorder holds a lock on its trace. A file that nobody has locked is moved aside; one that
//! is locked is left alone, and the new run takes another name. Nothing is ever overwritten.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, UNIX_EPOCH};

use rustix::fs::{CWD, RenameFlags};

use crate::files::{Control, Spool};

/// How long a recorder whose job has ended gets to finish.
const FINISH_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Claim {
    /// The new trace file, empty and locked.
    pub file: File,
    pub path: PathBuf,
    /// Where the older file of this name was moved.
    pub older: Option<PathBuf>,
}

/// Claims `wanted`, or a name beside it if a running job is writing to `wanted`.
pub fn claim(wanted: &Path) -> io::Result<Claim> {
    let mut older = None;
    let started = Instant::now();
    while started.elapsed() < FINISH_TIMEOUT {
        match create(wanted) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            created => return Ok(Claim { file: created?, path: wanted.into(), older }),
        }
        if fs::metadata(wanted).is_ok_and(|found| !found.is_file()) {
            return Err(io::Error::other("it exists and is not a regular file"));
        }
        let Ok(existing) = File::open(wanted) else { break };
        match existing.try_lock() {
            Ok(()) => older = move_aside(wanted, &existing)?.or(older),
            Err(TryLockError::WouldBlock) if is_finishing(wanted) => {
                std::thread::sleep(Duration::from_millis(5));
            }
            Err(_) => break,
        }
    }
    Ok(Claim { older, ..claim_beside(wanted)? })
}

/// Claims a name like `wanted` with this process's pid in it.
pub fn claim_beside(wanted: &Path) -> io::Result<Claim> {
    let (file, path) = first_free(wanted, &std::process::id().to_string(), create)?;
    Ok(Claim { file, path, older: None })
}

fn create(path: &Path) -> io::Result<File> {
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    // On a file system without locks, a later run cannot lock this file either, and leaves it
    // alone.
    _ = file.try_lock();
    Ok(file)
}

/// Whether the job that is writing `path` has ended.
fn is_finishing(path: &Path) -> bool {
    let Some(run) = crate::recover::read_run(path) else { return true };
    let control = Spool::find(path, &run).and_then(|spool| Control::open(&spool).ok());
    control.is_none_or(|control| !control.manifest.root.is_alive())
}

/// Renames `path` to a dated name, unless `path` no longer refers to the file `locked`.
fn move_aside(path: &Path, locked: &File) -> io::Result<Option<PathBuf>> {
    let locked = locked.metadata()?;
    if !fs::metadata(path).is_ok_and(|now| (now.dev(), now.ino()) == (locked.dev(), locked.ino())) {
        return Ok(None);
    }
    // The formatter takes the years 1970 to 9999.
    let written = UNIX_EPOCH + Duration::from_secs(locked.mtime().clamp(0, 1 << 37) as u64);
    let date = humantime::format_rfc3339_seconds(written).to_string().replace([':', '-'], "");
    first_free(path, &date, |to| rename_without_replacing(path, to)).map(|((), to)| Some(to))
}

fn rename_without_replacing(from: &Path, to: &Path) -> io::Result<()> {
    match rustix::fs::renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        // Some file systems, such as NFS, do not support `RENAME_NOREPLACE`.
        Err(error) if error != rustix::io::Errno::EXIST => {
            fs::hard_link(from, to).and_then(|()| fs::remove_file(from))
        }
        other => Ok(other?),
    }
}

/// Tries `trace.TAG.bin`, `trace.TAG-2.bin` and so on, until `take` finds a name free.
fn first_free<T>(
    path: &Path,
    tag: &str,
    take: impl Fn(&Path) -> io::Result<T>,
) -> io::Result<(T, PathBuf)> {
    for attempt in 1..10_000 {
        let mut name = path.file_stem().unwrap_or_default().to_owned();
        name.push(if attempt == 1 { format!(".{tag}") } else { format!(".{tag}-{attempt}") });
        if let Some(extension) = path.extension() {
            name.push(".");
            name.push(extension);
        }
        let candidate = path.with_file_name(name);
        match take(&candidate) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            taken => return Ok((taken?, candidate)),
        }
    }
    Err(ErrorKind::AlreadyExists.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_of_the_same_second_all_survive() {
        let folder = tempfile::tempdir().unwrap();
        let wanted = folder.path().join("trace.bin");
        let moved = ["a", "b"].map(|text| {
            fs::write(&wanted, text).unwrap();
            File::open(&wanted)
                .unwrap()
                .set_modified(UNIX_EPOCH + Duration::from_secs(61))
                .unwrap();
            let older = claim(&wanted).unwrap().older.unwrap();
            assert_eq!(fs::read_to_string(&older).unwrap(), text);
            older.file_name().unwrap().to_owned()
        });
        assert_eq!(moved, ["trace.19700101T000101Z.bin", "trace.19700101T000101Z-2.bin"]);
    }
}
