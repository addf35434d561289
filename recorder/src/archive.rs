//! The recorder's trace file, which it appends to, checks for outside changes, and thins near the
//! size limit.
//!
//! Thinning takes seconds for a large file, so a thread writes a draft of what is there while the
//! recorder goes on. The frames that were appended meanwhile are then copied to the draft, which is
//! renamed over the trace.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::thread::JoinHandle;

use memshim_trace::file::Writer;
use memshim_trace::record::Record;

use memshim_spool::drain::journal::{Extent, Journal};
use memshim_spool::{Failure, draft_path};

pub struct Archive {
    writer: Writer<File>,
    generation: u32,
    limit_bytes: u64,
    thin_at_bytes: u64,
    draft: Option<Draft>,
}

struct Draft {
    path: PathBuf,
    /// How many bytes of the trace the draft replaces.
    covered_bytes: u64,
    thread: JoinHandle<io::Result<Writer<File>>>,
}

impl Archive {
    /// `file` must be locked, and already holds `length` bytes.
    pub fn new(file: File, length: u64, limit_bytes: u64) -> Self {
        let (writer, thin_at_bytes) = (Writer::resume(file, length), limit_bytes / 4 * 3);
        Self { writer, generation: 0, limit_bytes, thin_at_bytes, draft: None }
    }

    pub fn extent(&self) -> Extent {
        Extent { generation: self.generation, bytes: self.writer.length() }
    }

    /// All that was appended before must have been committed to `journal`.
    pub fn append(&mut self, records: &[Record], journal: &mut Journal) -> Result<(), Failure> {
        let status = self.writer.output().metadata()?;
        if status.nlink() == 0 {
            return Err(Failure::Deleted);
        } else if status.len() != self.writer.length() {
            return Err(Failure::Changed);
        }
        let frames = self.writer.pack(records)?;
        let fits =
            |archive: &Self| archive.writer.length() + frames.len() as u64 <= archive.limit_bytes;
        if self.draft.as_ref().is_some_and(|draft| draft.thread.is_finished()) || !fits(self) {
            self.adopt_draft(journal)?;
        }
        if self.draft.is_none() && (self.writer.length() >= self.thin_at_bytes || !fits(self)) {
            self.begin_draft()?;
        }
        if !fits(self) {
            self.adopt_draft(journal)?;
        }
        fits(self).then_some(()).ok_or(Failure::Limit)?;
        self.writer.append_frames(&frames)?;
        Ok(())
    }

    /// A path that reaches the trace even after it has been moved.
    fn link(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.writer.output().as_raw_fd()).into()
    }

    fn begin_draft(&mut self) -> io::Result<()> {
        let (link, covered_bytes) = (self.link(), self.writer.length());
        let run = memshim_spool::read_run(&link).ok_or(io::ErrorKind::InvalidData)?;
        let (path, limit_bytes) = (draft_path(&fs::read_link(&link)?, run.id), self.limit_bytes);
        let to = path.clone();
        let thread = std::thread::Builder::new().spawn(move || {
            let input = || Ok(BufReader::new(File::open(&link)?).take(covered_bytes));
            let output = || {
                _ = fs::remove_file(&to);
                OpenOptions::new().write(true).create_new(true).mode(0o600).open(&to)
            };
            let writer = memshim_trace::thin::thin(input, output, limit_bytes)?;
            // Without the sync, a power cut after the rename could leave an empty trace.
            writer.output().sync_all().map(|()| writer)
        })?;
        self.draft = Some(Draft { path, covered_bytes, thread });
        Ok(())
    }

    /// Waits for the draft, if there is one, and replaces the trace with it if it is smaller.
    fn adopt_draft(&mut self, journal: &mut Journal) -> Result<(), Failure> {
        let Some(Draft { path, covered_bytes, thread }) = self.draft.take() else { return Ok(()) };
        let adopt = || -> io::Result<()> {
            let mut writer = thread.join().map_err(|_| io::ErrorKind::InvalidData)??;
            let (mut old, mut buffer) = (File::open(self.link())?, Vec::new());
            old.seek(SeekFrom::Start(covered_bytes))?;
            while (&old).take(1 << 20).read_to_end(&mut buffer)? > 0 {
                writer.append_frames(&buffer)?;
                buffer.clear();
            }
            if writer.length() >= self.writer.length() {
                return fs::remove_file(&path);
            }
            _ = writer.output().try_lock();
            writer.output().set_permissions(old.metadata()?.permissions())?;
            // A kill may leave either file under the name, so the journal has to describe both.
            let extent = Extent { generation: self.generation + 1, bytes: writer.length() };
            journal.commit(&[self.extent(), extent])?;
            fs::rename(&path, fs::read_link(self.link())?)?;
            (self.writer, self.generation) = (writer, extent.generation);
            Ok(())
        };
        adopt().inspect_err(|_| _ = fs::remove_file(&path))?;
        let room_bytes = self.limit_bytes.saturating_sub(self.writer.length());
        // If thinning gained almost no room, it is tried again only when the file is full.
        self.thin_at_bytes =
            self.limit_bytes - if room_bytes > self.limit_bytes / 8 { room_bytes / 3 } else { 0 };
        Ok(())
    }
}

impl Drop for Archive {
    fn drop(&mut self) {
        if let Some(draft) = self.draft.take() {
            _ = draft.thread.join();
            _ = fs::remove_file(draft.path);
        }
    }
}
