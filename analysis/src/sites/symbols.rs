//! Which function does a native address belong to?
//!
//! The names come from the libraries on this machine, and only from those that the job had loaded.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use blazesym::symbolize::source::{Elf, Source};
use blazesym::symbolize::{Input, Symbolizer};

use memshim_trace::model::Trace;

use super::Frame;
use crate::programs::text_of;

thread_local! {
    /// All look-ups share one symbolizer, since unpacking a library's debugging information is
    /// slow.
    static SYMBOLIZER: Symbolizer =
        Symbolizer::builder().enable_inlined_fns(false).enable_auto_reload(false).build();
}

pub struct Symbols {
    run_started_unix_s: u64,
    /// Whether the library on disk is the one that the job loaded, cached by path and build id.
    is_the_same: RefCell<HashMap<(PathBuf, Vec<u8>), bool>>,
}

impl Symbols {
    pub fn of(trace: &Trace) -> Self {
        let run_started_unix_s = trace.run.as_ref().map_or(0, |run| run.started_unix_s);
        Self { run_started_unix_s, is_the_same: RefCell::default() }
    }

    pub fn frame(&self, library: &[u8], build_id: &[u8], offset: u32) -> Frame {
        SYMBOLIZER.with(|symbolizer| self.look_up(symbolizer, library, build_id, offset))
    }

    fn look_up(
        &self,
        symbolizer: &Symbolizer,
        library: &[u8],
        build_id: &[u8],
        offset: u32,
    ) -> Frame {
        let path = Path::new(OsStr::from_bytes(library));
        let mut known = self.is_the_same.borrow_mut();
        let is_the_same = *known
            .entry((path.into(), build_id.into()))
            .or_insert_with(|| self.check(path, build_id));
        let look_up = || {
            let (source, address) = (Source::Elf(Elf::new(path)), Input::VirtOffset(offset.into()));
            symbolizer.symbolize_single(&source, address).ok()?.into_sym()
        };
        let symbol = is_the_same.then(look_up).flatten();
        let code = symbol.as_ref().and_then(|symbol| symbol.code_info.as_ref());
        let (file, line) = code
            .and_then(|code| {
                Some((
                    text_of(code.to_path().as_os_str().as_bytes()),
                    code.line.filter(|line| *line > 0)?,
                ))
            })
            .unwrap_or_else(|| (text_of(library), 0));
        let function =
            symbol.map_or_else(|| format!("{offset:#x}"), |symbol| symbol.name.into_owned());
        let native = Some((text_of(library), offset));
        Frame {
            file,
            line,
            qualified_name: function.clone(),
            function,
            source: None,
            is_users: true,
            native,
        }
    }

    /// Whether the file at `path` is the library that the job loaded. One without a build id passes
    /// if it has not changed since the run began.
    fn check(&self, path: &Path, build_id: &[u8]) -> bool {
        let Some(status) = std::fs::metadata(path).ok().filter(std::fs::Metadata::is_file) else {
            return false;
        };
        match blazesym::helper::read_elf_build_id(path) {
            Ok(Some(found)) => *found == *build_id,
            Ok(None) => build_id.is_empty() && status.ctime() <= self.run_started_unix_s as i64,
            Err(_) => false,
        }
    }
}
