//! A consumer's offsets, and its side of a fetch session. An idle partition costs a fetch nothing.

use millrace_wire::v2::extension::SessionFetch;

/// The next offset that a consumer wants from a partition.
#[derive(Clone, Copy, Debug)]
pub struct Cursor {
    pub partition: u32,
    pub offset: u64,
}

pub struct Cursors {
    /// In the order of their partitions.
    all: Vec<Cursor>,
    asks_for_sessions: bool,
    /// The id, and the epoch of the last request.
    session: Option<(u32, u32)>,
    /// The partitions that the last reply named.
    reported: Vec<u32>,
    forgotten: Vec<u32>,
}

/// What one fetch says.
pub(super) struct Listing {
    /// The id and the epoch, which are 0 to ask for a session.
    pub session: Option<(u32, u32)>,
    pub cursors: Vec<Cursor>,
    pub forgotten: Vec<u32>,
}

impl Cursors {
    pub fn new(all: Vec<Cursor>, asks_for_sessions: bool) -> Self {
        assert!(all.is_sorted_by_key(|cursor| cursor.partition));
        Self {
            all,
            asks_for_sessions,
            session: None,
            reported: Vec::new(),
            forgotten: Vec::new(),
        }
    }

    pub fn all(&self) -> &[Cursor] {
        &self.all
    }

    /// Stops reading the partitions that have reached their end.
    pub fn drop_finished(&mut self, ends: &[u64]) {
        let is_finished = |cursor: &mut Cursor| cursor.offset >= ends[cursor.partition as usize];
        let finished = self.all.extract_if(.., is_finished);
        self.forgotten
            .extend(finished.map(|cursor| cursor.partition));
    }

    pub(super) fn asks_for_sessions(&self) -> bool {
        self.asks_for_sessions
    }

    pub(super) fn stop_asking_for_sessions(&mut self) {
        (self.asks_for_sessions, self.session) = (false, None);
    }

    pub(super) fn next_listing(&mut self) -> Listing {
        let (reported, forgotten) = (
            std::mem::take(&mut self.reported),
            std::mem::take(&mut self.forgotten),
        );
        let Some((_, epoch)) = &mut self.session else {
            // A reply that fills up with the first partitions must not starve the last.
            let (before, after) = self.all.split_at(fastrand::usize(..self.all.len()));
            let session = self.asks_for_sessions.then_some((0, 0));
            return Listing {
                session,
                cursors: [after, before].concat(),
                forgotten: Vec::new(),
            };
        };
        *epoch = SessionFetch::next_epoch(*epoch);
        let cursor = |partition| Some(self.all[self.find(partition)?]);
        Listing {
            session: self.session,
            cursors: reported.into_iter().filter_map(cursor).collect(),
            forgotten,
        }
    }

    /// Takes the id in a reply, or 0 if it has no session.
    pub(super) fn note_session(&mut self, id: u32) {
        let epoch = self.session.map_or(0, |(_, epoch)| epoch);
        self.session = (id != 0).then_some((id, epoch));
    }

    /// The cursor of a partition for which a reply has news, or `None` if it was not asked for.
    pub(super) fn reported(&mut self, partition: u32) -> Option<&mut Cursor> {
        let at = self.find(partition)?;
        if self.session.is_some() {
            self.reported.push(partition);
        }
        Some(&mut self.all[at])
    }

    fn find(&self, partition: u32) -> Option<usize> {
        self.all
            .binary_search_by_key(&partition, |cursor| cursor.partition)
            .ok()
    }
}
