//! The terminal's alternate screen, which is left as it was found.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossterm::cursor::{Hide, MoveTo, Show};
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::style::Print;
use crossterm::terminal::{self, Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen};
use crossterm::{execute, queue};
use signal_hook::consts::{SIGINT, SIGQUIT, SIGTERM};

/// How soon a signal is noticed.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Screen {
    has_keyboard: bool,
    is_signalled: Arc<AtomicBool>,
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        let is_signalled = Arc::<AtomicBool>::default();
        for signal in [SIGINT, SIGQUIT, SIGTERM] {
            signal_hook::flag::register(signal, is_signalled.clone())?;
        }
        let has_keyboard = terminal::enable_raw_mode().is_ok();
        let screen = Self {
            has_keyboard,
            is_signalled,
        };
        execute!(io::stdout(), EnterAlternateScreen, Hide).map(|()| screen)
    }

    /// Shows what fits of `text` for this long. Returns false if the user quits.
    pub fn show(&self, text: &str, time: Duration) -> io::Result<bool> {
        let size = terminal::size().ok().filter(|(_, rows)| *rows > 0);
        let (columns, rows) = size.unwrap_or((80, 24));
        let fits = usize::from(rows - 1);
        let footer = match text.trim_end().lines().count().saturating_sub(fits) {
            0 => "q quits".into(),
            hidden => format!("q quits; {hidden} more lines need a taller window, or --count 1"),
        };
        let mut out = io::BufWriter::new(io::stdout());
        for (row, line) in (0..).zip(text.lines().take(fits).chain([&*footer])) {
            let line = String::from_iter(line.chars().take(columns.saturating_sub(1).into()));
            queue!(
                out,
                MoveTo(0, row),
                Print(line),
                Clear(ClearType::UntilNewLine)
            )?;
        }
        execute!(out, Clear(ClearType::FromCursorDown))?;

        let until = Instant::now() + time;
        while Instant::now() < until && !self.is_signalled.load(Relaxed) {
            if !self.has_keyboard {
                std::thread::sleep(POLL_INTERVAL);
            } else if event::poll(POLL_INTERVAL)? && is_quit(&event::read()?) {
                return Ok(false);
            }
        }
        Ok(!self.is_signalled.load(Relaxed))
    }
}

/// In raw mode Ctrl-C arrives as a key, not as a signal.
fn is_quit(event: &Event) -> bool {
    let Event::Key(key) = event else { return false };
    matches!(
        (key.code, key.modifiers),
        (KeyCode::Char('q' | 'Q'), _) | (KeyCode::Char('c'), KeyModifiers::CONTROL)
    )
}

impl Drop for Screen {
    fn drop(&mut self) {
        _ = execute!(io::stdout(), Show, LeaveAlternateScreen);
        _ = terminal::disable_raw_mode();
    }
}
