//! Reads a trace from wherever the user has it: a file, a gzipped file, or a pipe.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use memshim_trace::file::OpenError;
use memshim_trace::model::Trace;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Reads the trace at `path`, with whatever its rings still hold. `-` is standard input.
/// `progress` is told how many bytes of a plain file have been read.
pub fn read_trace(path: &Path, progress: &dyn Fn(u64)) -> Result<Trace, OpenError> {
    if path == Path::new("-") {
        return read_stream(Path::new("/dev/stdin"));
    }
    // A pipe can be read only once, so it must not be opened just to check for gzip.
    if !path.metadata()?.is_file() || is_gzipped(&mut BufReader::new(File::open(path)?))? {
        return read_stream(path);
    }
    memshim_spool::open(path, progress)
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

/// A reader that reports the end of the file where the gzip stream is cut or damaged, so that the
/// intact part of the trace can still be read.
struct UpToDamage<R>(R);

impl<R: Read> Read for UpToDamage<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer) {
            Err(error) if error.raw_os_error().is_none() => Ok(0),
            other => other,
        }
    }
}
