//! Small tools for tasks that share one core.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use crate::host::Task;

/// Wakes one task. A notice given while nobody waits is kept.
#[derive(Default)]
pub(crate) struct Signal {
    raised: Cell<bool>,
    waker: RefCell<Option<Waker>>,
}

impl Signal {
    pub fn notify(&self) {
        self.raised.set(true);
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    /// Has the next notice wake the calling task.
    pub fn register(&self, cx: &Context<'_>) {
        let mut waker = self.waker.borrow_mut();
        if !waker
            .as_ref()
            .is_some_and(|waker| waker.will_wake(cx.waker()))
        {
            *waker = Some(cx.waker().clone());
        }
    }

    pub async fn wait(&self) {
        poll_fn(|cx| {
            if self.raised.take() {
                return Poll::Ready(());
            }
            self.register(cx);
            Poll::Pending
        })
        .await;
    }
}

/// Lets one task at a time through a section that awaits.
#[derive(Default)]
pub(crate) struct Turnstile {
    taken: Cell<bool>,
    /// Bounded by the log's handful of tasks.
    waiting: RefCell<Vec<Waker>>,
}

pub(crate) struct Turn<'a>(&'a Turnstile);

impl Turnstile {
    pub async fn enter(&self) -> Turn<'_> {
        poll_fn(|cx| {
            if self.taken.replace(true) {
                self.waiting.borrow_mut().push(cx.waker().clone());
                return Poll::Pending;
            }
            Poll::Ready(Turn(self))
        })
        .await
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.taken.set(false);
        self.0.waiting.take().into_iter().for_each(Waker::wake);
    }
}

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
