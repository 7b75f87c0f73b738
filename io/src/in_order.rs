//! Several disk operations in flight, with their results in order.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll};

use millrace_runtime::Task;

enum Slot<T> {
    Running(Task<T>),
    Done(T),
}

/// Runs operations together, and yields their results in the order they were pushed. The caller
/// bounds how many.
pub(crate) struct InOrder<Tag, T>(VecDeque<(Tag, Slot<T>)>);

impl<Tag, T> InOrder<Tag, T> {
    pub fn new() -> Self {
        Self(VecDeque::new())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn push(&mut self, tag: Tag, task: Task<T>) {
        self.0.push_back((tag, Slot::Running(task)));
    }

    /// Puts an operation in the place of the one that was yielded last.
    pub fn push_front(&mut self, tag: Tag, task: Task<T>) {
        self.0.push_front((tag, Slot::Running(task)));
    }

    /// Advances every operation. `None` means that there are none.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<(Tag, T)>> {
        for (_, slot) in &mut self.0 {
            if let Slot::Running(task) = slot
                && let Poll::Ready(result) = task.as_mut().poll(cx)
            {
                *slot = Slot::Done(result);
            }
        }
        match self.0.pop_front() {
            None => Poll::Ready(None),
            Some((tag, Slot::Done(result))) => Poll::Ready(Some((tag, result))),
            Some(running) => {
                self.0.push_front(running);
                Poll::Pending
            }
        }
    }

    pub async fn next(&mut self) -> Option<(Tag, T)> {
        poll_fn(|cx| self.poll_next(cx)).await
    }
}
