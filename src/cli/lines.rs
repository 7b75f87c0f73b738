//! Standard input as runs of whole lines, read on a thread of its own so that
//! a quiet input holds nothing else up.
//!
//! Only `\n` ends a line. At most a few runs, and one unfinished line of
//! bounded length, are in memory.

use std::io::{self, Read};

use async_channel::Receiver;

const READ_BYTES: usize = 256 * 1024;

#[derive(Debug, thiserror::Error)]
pub enum InputError {
    /// Every line before it has been passed on.
    #[error("the line is too long")]
    TooLong,
    #[error("cannot read standard input: {0}")]
    Read(#[from] io::Error),
}

/// Whole lines, each with its `\n`.
pub struct Run(Vec<u8>);

impl Run {
    /// The lines without their `\n`.
    pub fn lines(&self) -> impl Iterator<Item = &[u8]> {
        let mut start = 0;
        memchr::memchr_iter(b'\n', &self.0)
            .map(move |end| &self.0[std::mem::replace(&mut start, end + 1)..end])
    }
}

/// Starts reading. Waiting for the end of a line stops once it is longer than
/// `line_bytes_max`; the caller checks the lines that did end.
pub fn read_stdin(line_bytes_max: usize) -> io::Result<Receiver<Result<Run, InputError>>> {
    let (sender, receiver) = async_channel::bounded(4);
    let read = move || {
        let emit = |run| sender.send_blocking(Ok(run)).is_ok();
        if let Err(error) = split(io::stdin().lock(), line_bytes_max, emit) {
            _ = sender.send_blocking(Err(error));
        }
    };
    std::thread::Builder::new()
        .name("stdin".into())
        .spawn(read)?;
    Ok(receiver)
}

fn split(
    mut input: impl Read,
    line_bytes_max: usize,
    mut emit: impl FnMut(Run) -> bool,
) -> Result<(), InputError> {
    let (mut buffer, mut unfinished) = (vec![0; READ_BYTES], Vec::new());
    loop {
        let mut fresh = match input.read(&mut buffer) {
            Ok(0) => break,
            Ok(bytes) => &buffer[..bytes],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => return Err(error.into()),
        };
        if let Some(last_end) = memchr::memrchr(b'\n', fresh) {
            unfinished.extend_from_slice(&fresh[..=last_end]);
            fresh = &fresh[last_end + 1..];
            if !emit(Run(std::mem::take(&mut unfinished))) {
                return Ok(());
            }
        }
        unfinished.extend_from_slice(fresh);
        if unfinished.len() > line_bytes_max {
            return Err(InputError::TooLong);
        }
    }
    if !unfinished.is_empty() {
        unfinished.push(b'\n');
        emit(Run(unfinished));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_do_not_depend_on_where_reads_end() {
        let input = b"a\r\n\n\xff\0\nlast";
        for (first, second) in (0..input.len()).map(|cut| input.split_at(cut)) {
            let mut lines = Vec::new();
            let collect = |run: Run| {
                lines.extend(run.lines().map(<[u8]>::to_vec));
                true
            };
            split(first.chain(second), 4, collect).unwrap();
            assert_eq!(lines, [&b"a\r"[..], b"", b"\xff\0", b"last"]);
        }
    }

    #[test]
    fn a_line_without_end_is_refused() {
        let result = split(io::repeat(b'x'), 1 << 20, |_| true);
        assert!(matches!(result, Err(InputError::TooLong)));
    }
}
