//! A file of shared words, followed by a description that never changes.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use memshim_trace::ring::LAYOUT;
use memshim_trace::ring::mapping::Mapping;
use rustix::io::Errno;
use rustix::process::Resource;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Makes the file under another name and renames it, so that nobody sees it half made.
pub fn create(path: &Path, words: usize, description: &impl Serialize) -> io::Result<Mapping> {
    let bytes = Mapping::bytes_for(words);
    let description = postcard::to_stdvec(&(LAYOUT, description)).map_err(io::Error::other)?;
    // Going over the limit would kill the job with SIGXFSZ.
    let limit = rustix::process::getrlimit(Resource::Fsize).current;
    if limit.is_some_and(|limit| limit < (bytes + description.len()) as u64) {
        return Err(Errno::FBIG.into());
    }
    let draft = path.with_extension("draft");
    let file =
        OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(&draft)?;
    let made = reserve(&file, bytes as u64)
        .and_then(|()| file.write_all_at(&description, bytes as u64))
        .and_then(|()| Mapping::new(&file, bytes))
        .and_then(|mapping| fs::rename(&draft, path).map(|()| mapping));
    made.inspect_err(|_| _ = fs::remove_file(&draft))
}

/// Takes the disk space now: a store into a hole of a full disk would kill the job with SIGBUS.
fn reserve(file: &File, bytes: u64) -> io::Result<()> {
    static ZEROS: [u8; 4096] = [0; 4096];
    match rustix::io::retry_on_intr(|| {
        rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, bytes)
    }) {
        Err(Errno::OPNOTSUPP) => (0..bytes).step_by(ZEROS.len()).try_for_each(|at| {
            file.write_all_at(&ZEROS[..ZEROS.len().min((bytes - at) as usize)], at)
        }),
        other => Ok(other?),
    }
}

pub fn open<T: DeserializeOwned>(path: &Path, words: usize) -> io::Result<(Mapping, T)> {
    let bytes = Mapping::bytes_for(words);
    let mut file = OpenOptions::new().read(true).write(true).open(path)?;
    let mut description = Vec::new();
    file.seek(SeekFrom::Start(bytes as u64))?;
    (&file).take(1 << 20).read_to_end(&mut description)?;
    match postcard::from_bytes(&description) {
        Ok((LAYOUT, description)) => Ok((Mapping::new(&file, bytes)?, description)),
        _ => Err(io::Error::other("it was made by another version of memshim")),
    }
}
