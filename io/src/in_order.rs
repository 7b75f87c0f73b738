//! Several disk operations in flight, with their results in order.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll};

use millrace_runtime::Task;

enum Operation<T> {
    Running(Task<T>),
    Done(T),
}

/// Runs operations together, and yields their results in the order they were pushed. The caller
/// bounds how many.
pub(crate) struct InOrder<Tag, T>(VecDeque<(Tag, Operation<T>)>);

impl<Tag, T> InOrder<Tag, T> {
    pub fn new() -> Self {
        Self(VecDeque::new())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn push(&mut self, tag: Tag, task: Task<T>) {
        self.0.push_back((tag, Operation::Running(task)));
    }

    /// Puts an operation in the place of the one that was yielded last.
    pub fn push_front(&mut self, tag: Tag, task: Task<T>) {
        self.0.push_front((tag, Operation::Running(task)));
    }

    /// Gets every operation under way, and waits for none.
    pub async fn start(&mut self) {
        poll_fn(|cx| {
            self.advance(cx);
            Poll::Ready(())
        })
        .await;
    }

    fn advance(&mut self, cx: &mut Context<'_>) {
        for (_, operation) in &mut self.0 {
            if let Operation::Running(task) = operation
                && let Poll::Ready(result) = task.as_mut().poll(cx)
            {
                *operation = Operation::Done(result);
            }
        }
    }

    /// Advances every operation. `None` means that there are none.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<(Tag, T)>> {
        self.advance(cx);
        match self.0.pop_front() {
            None => Poll::Ready(None),
            Some((tag, Operation::Done(result))) => Poll::Ready(Some((tag, result))),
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
