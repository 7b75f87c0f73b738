//! Splitting a list of partitions by lane, and putting the answers back in order.

use millrace_state::{Error, LaneId, Placement};

/// The positions of `places` on each lane, the lanes in the order in which they first appear.
pub(super) fn by_lane(places: impl Iterator<Item = Placement>) -> Vec<(LaneId, Vec<usize>)> {
    let mut lanes: Vec<(LaneId, Vec<usize>)> = Vec::new();
    for (at, place) in places.enumerate() {
        match lanes.iter_mut().find(|(lane, _)| *lane == place.lane) {
            Some((_, positions)) => positions.push(at),
            None => lanes.push((place.lane, vec![at])),
        }
    }
    lanes
}

/// Puts the answers of the lanes that [`by_lane`] gave back in the order of its places.
pub(super) fn scatter_all<T: Clone>(
    lanes: &[(LaneId, Vec<usize>)],
    answers: Vec<Result<Vec<Result<T, Error>>, Error>>,
) -> Vec<Result<T, Error>> {
    let count: usize = lanes.iter().map(|(_, positions)| positions.len()).sum();
    let mut all = vec![Err(Error::PartitionRetired); count];
    for ((_, positions), answer) in lanes.iter().zip(answers) {
        scatter(&mut all, positions, answer);
    }
    all
}

/// Puts one lane's results, or its one error, in their places.
pub fn scatter<T>(
    all: &mut [Result<T, Error>],
    positions: &[usize],
    answer: Result<Vec<Result<T, Error>>, Error>,
) {
    match answer {
        Ok(results) => (positions.iter().zip(results)).for_each(|(&at, result)| all[at] = result),
        Err(error) => positions
            .iter()
            .for_each(|&at| all[at] = Err(error.clone())),
    }
}
