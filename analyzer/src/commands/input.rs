//! Reads a trace from wherever the user has it: a file, a gzipped file, or a pipe.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use memshim_trace::file::OpenError;
use memshim_trace::model::Trace;

use super::progress;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// `-` is standard input.
pub fn read(path: &Path) -> Result<Trace, OpenError> {
    let is_stdin = path == Path::new("-");
    let source = if is_stdin { Path::new("/dev/stdin") } else { path };
    let status = source.metadata()?;
    // Even opening a pipe can take a while.
    if is_stdin || !status.is_file() || is_gzipped(&mut BufReader::new(File::open(path)?))? {
        return progress::waiting("reading", || read_stream(source));
    }
    progress::with_bar("reading", Some(status.len()), |bar| {
        memshim_recorder::open(path, &|at| bar.set_position(at))
    })
}

fn is_gzipped(input: &mut impl BufRead) -> io::Result<bool> {
    Ok(input.fill_buf()?.starts_with(&GZIP_MAGIC))
}

fn read_stream(path: &Path) -> Result<Trace, OpenError> {
    let mut input = BufReader::new(File::open(path)?);
    if is_gzipped(&mut input)? {
        Trace::read(UpToDamage(MultiGzDecoder::new(input)))
    } else {
        Trace::read(input)
    }
}

/// Ends where the packed data is cut or damaged, so that the trace is read as far as it is whole.
struct UpToDamage<R>(R);

impl<R: Read> Read for UpToDamage<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer) {
            Err(error) if error.raw_os_error().is_none() => Ok(0),
            other => other,
        }
    }
}
