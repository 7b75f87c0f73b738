//! The terminal's alternate screen, which is left as it was found.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use signal_hook::consts::{SIGINT, SIGQUIT, SIGTERM};

const ENTER: &str = "\x1b[?1049h\x1b[?25l";
const LEAVE: &str = "\x1b[?25h\x1b[?1049l";
/// How soon a signal is noticed.
const GLANCE: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 50_000_000,
};

pub struct Screen {
    /// The keyboard's modes as they were, if there is one.
    keyboard: Option<Termios>,
    is_signalled: Arc<AtomicBool>,
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        let screen = Self {
            keyboard: termios::tcgetattr(io::stdin()).ok(),
            is_signalled: Arc::default(),
        };
        for signal in [SIGINT, SIGQUIT, SIGTERM] {
            signal_hook::flag::register(signal, screen.is_signalled.clone())?;
        }
        if let Some(mut modes) = screen.keyboard.clone() {
            modes.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
            termios::tcsetattr(io::stdin(), OptionalActions::Now, &modes)?;
        }
        send(ENTER).map(|()| screen)
    }

    /// Shows what fits of `text` for this long. Returns false if the user has had enough.
    pub fn show(&self, text: &str, time: Duration) -> io::Result<bool> {
        let size = termios::tcgetwinsize(io::stdout())
            .ok()
            .filter(|size| size.ws_row > 0);
        let (rows, columns) = size.map_or((24, 80), |size| (size.ws_row, size.ws_col));
        let fits = usize::from(rows - 1);
        let hidden = text.trim_end().lines().count().saturating_sub(fits);
        let footer = match hidden {
            0 => "q quits".into(),
            _ => format!("q quits; {hidden} more lines need a taller window, or --count 1"),
        };
        let cut = |line: &str| {
            String::from_iter(line.chars().take(usize::from(columns).saturating_sub(1)))
        };
        let lines = Vec::from_iter(text.lines().take(fits).chain([&*footer]).map(cut));
        send(&format!("\x1b[H{}\x1b[J", lines.join("\x1b[K\n")))?;

        let (until, input) = (Instant::now() + time, io::stdin());
        while Instant::now() < until && !self.is_signalled.load(Relaxed) {
            let mut watched = Vec::from_iter(
                self.keyboard
                    .iter()
                    .map(|_| PollFd::new(&input, PollFlags::IN)),
            );
            if poll(&mut watched, Some(&GLANCE)).is_ok_and(|ready| ready > 0) {
                let mut key = [0];
                if rustix::io::read(&input, &mut key)? == 0 || key.eq_ignore_ascii_case(b"q") {
                    return Ok(false);
                }
            }
        }
        Ok(!self.is_signalled.load(Relaxed))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        _ = send(LEAVE);
        if let Some(modes) = &self.keyboard {
            _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, modes);
        }
    }
}

fn send(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush())
}
