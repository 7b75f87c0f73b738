//! The directories of a simulated disk.
//!
//! A power loss keeps any subset of a directory's unsynced changes, except that changes to one
//! name keep their order, and a rename within a directory is kept or lost whole.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use fastrand::Rng;

use super::counters::Counters;

pub(super) type Inode = u64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Node {
    File(Inode),
    Directory,
}

type Entries = BTreeMap<String, Node>;
/// Names that change together. `None` removes one.
type Change = Vec<(String, Option<Node>)>;

fn apply(entries: &mut Entries, change: &Change) {
    for (name, node) in change {
        match node {
            Some(node) => entries.insert(name.clone(), *node),
            None => entries.remove(name),
        };
    }
}

#[derive(Clone, Default)]
struct Directory {
    visible: Entries,
    durable: Entries,
    unsynced: Vec<Change>,
    /// How many changes came before those in `unsynced`.
    settled: usize,
}

impl Directory {
    fn change(&mut self, change: Change) {
        apply(&mut self.visible, &change);
        self.unsynced.push(change);
    }
}

#[derive(Clone)]
pub(super) struct Names {
    directories: BTreeMap<PathBuf, Directory>,
}

fn split(path: &Path) -> io::Result<(&Path, &str)> {
    let name = path.file_name().and_then(|name| name.to_str());
    path.parent()
        .zip(name)
        .ok_or(ErrorKind::InvalidInput.into())
}

impl Names {
    /// The root and the working directory are there from the start.
    pub(super) fn new() -> Self {
        Self {
            directories: ["/", "", "."]
                .map(|root| (root.into(), Directory::default()))
                .into(),
        }
    }

    fn directory(&self, dir: &Path) -> io::Result<&Directory> {
        self.directories.get(dir).ok_or(ErrorKind::NotFound.into())
    }

    fn directory_mut(&mut self, dir: &Path) -> io::Result<&mut Directory> {
        self.directories
            .get_mut(dir)
            .ok_or(ErrorKind::NotFound.into())
    }

    pub(super) fn file(&self, path: &Path) -> io::Result<Inode> {
        let (dir, name) = split(path)?;
        match self.directory(dir)?.visible.get(name) {
            Some(Node::File(inode)) => Ok(*inode),
            Some(Node::Directory) => Err(ErrorKind::IsADirectory.into()),
            None => Err(ErrorKind::NotFound.into()),
        }
    }

    pub(super) fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        Ok(self.directory(dir)?.visible.keys().cloned().collect())
    }

    pub(super) fn files(&self) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for (dir, directory) in &self.directories {
            let files = directory
                .visible
                .iter()
                .filter(|(_, node)| **node != Node::Directory);
            paths.extend(files.map(|(name, _)| dir.join(name)));
        }
        paths
    }

    /// The files that have a name now.
    pub(super) fn linked(&self) -> BTreeSet<Inode> {
        inodes(
            self.directories
                .values()
                .flat_map(|directory| directory.visible.values()),
        )
    }

    /// The files that have a name now, or might after a power loss.
    pub(super) fn reachable(&self) -> BTreeSet<Inode> {
        inodes(self.directories.values().flat_map(|directory| {
            let unsynced = directory
                .unsynced
                .iter()
                .flatten()
                .flat_map(|(_, node)| node);
            directory.durable.values().chain(unsynced)
        }))
    }

    pub(super) fn set(&mut self, path: &Path, node: Option<Node>) -> io::Result<()> {
        let (dir, name) = split(path)?;
        self.directory_mut(dir)?
            .change(vec![(name.to_owned(), node)]);
        Ok(())
    }

    pub(super) fn create_dir(&mut self, dir: &Path) -> io::Result<()> {
        if self.directories.contains_key(dir) {
            return Ok(());
        }
        if self.file(dir).is_ok() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        self.set(dir, Some(Node::Directory))?;
        self.directories
            .insert(dir.to_owned(), Directory::default());
        Ok(())
    }

    pub(super) fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let node = Some(Node::File(self.file(from)?));
        if self.directories.contains_key(to) {
            return Err(ErrorKind::IsADirectory.into());
        }
        let ((from_dir, from_name), (to_dir, to_name)) = (split(from)?, split(to)?);
        if from_dir != to_dir {
            self.set(to, node)?;
            return self.set(from, None);
        }
        let change = vec![(from_name.to_owned(), None), (to_name.to_owned(), node)];
        self.directory_mut(to_dir)?.change(change);
        Ok(())
    }

    /// How many changes `dir` has had. A sync covers only those from before it began.
    pub(super) fn sync_point(&self, dir: &Path) -> usize {
        self.directory(dir)
            .map_or(0, |directory| directory.settled + directory.unsynced.len())
    }

    pub(super) fn sync(&mut self, dir: &Path, point: usize) -> io::Result<()> {
        let directory = self.directory_mut(dir)?;
        for change in directory
            .unsynced
            .drain(..point.saturating_sub(directory.settled))
        {
            apply(&mut directory.durable, &change);
            directory.settled += 1;
        }
        Ok(())
    }

    /// Makes `path` and every directory above it durable.
    pub(super) fn sync_ancestors(&mut self, path: &Path) {
        for dir in path.ancestors().skip(1) {
            let _ = self.sync(dir, self.sync_point(dir));
        }
    }

    pub(super) fn power_loss(&mut self, rng: &mut Rng, counters: &mut Counters) {
        // Parents sort before their children, so a lost directory takes its whole tree along.
        for (dir, mut directory) in std::mem::take(&mut self.directories) {
            let named = |(parent, name): (&Path, &str)| {
                self.directory(parent)
                    .is_ok_and(|parent| parent.visible.contains_key(name))
            };
            if !split(&dir).map_or(true, named) {
                continue;
            }
            let mut lost = BTreeSet::new();
            for change in std::mem::take(&mut directory.unsynced) {
                if rng.bool() && !change.iter().any(|(name, _)| lost.contains(name)) {
                    apply(&mut directory.durable, &change);
                } else {
                    counters.names_dropped += 1;
                    lost.extend(change.into_iter().map(|(name, _)| name));
                }
            }
            directory.visible = directory.durable.clone();
            self.directories.insert(dir, directory);
        }
    }
}

fn inodes<'a>(nodes: impl Iterator<Item = &'a Node>) -> BTreeSet<Inode> {
    nodes
        .filter_map(|node| match node {
            Node::File(inode) => Some(*inode),
            Node::Directory => None,
        })
        .collect()
}
