//! The sticky assignor: shares that differ by one at most, with as few moves as that allows.

use std::cmp::Reverse;

/// Gives every partition an owner below `members`, of which there must be some.
///
/// `owners` holds the present owner of each partition, if it has one. Members keep those that come
/// first.
pub(super) fn balance(owners: &mut [Option<u16>], members: usize) {
    let mut owned = vec![0; members];
    for &owner in owners.iter().flatten() {
        owned[usize::from(owner)] += 1;
    }
    // Members that own most get the larger shares, which minimises moves.
    let mut by_owned: Vec<usize> = (0..members).collect();
    by_owned.sort_by_key(|&member| Reverse(owned[member]));
    let mut shares = vec![owners.len() / members; members];
    for &member in &by_owned[..owners.len() % members] {
        shares[member] += 1;
    }
    for owner in owners.iter_mut() {
        match owner.map(|member| &mut shares[usize::from(member)]) {
            Some(0) | None => *owner = None,
            Some(left) => *left -= 1,
        }
    }
    let mut takers = (0..)
        .zip(shares)
        .flat_map(|(member, left)| std::iter::repeat_n(member, left));
    for owner in owners.iter_mut().filter(|owner| owner.is_none()) {
        *owner = takers.next();
    }
    assert!(owners.iter().all(Option::is_some) && takers.next().is_none());
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn holdings() -> impl Strategy<Value = (usize, Vec<Option<u16>>)> {
        (1..9_u16).prop_flat_map(|members| {
            let owners = prop::collection::vec(prop::option::of(0..members), 0..40);
            (Just(usize::from(members)), owners)
        })
    }

    fn shares(owners: &[Option<u16>], members: usize) -> Vec<usize> {
        let share = |member| {
            owners
                .iter()
                .filter(|owner| **owner == Some(member))
                .count()
        };
        (0..members as u16).map(share).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn shares_are_even_and_no_even_assignment_moves_less((members, before) in holdings()) {
            let mut after = before.clone();
            balance(&mut after, members);

            let (fair, extra) = (before.len() / members, before.len() % members);
            let (had, has) = (shares(&before, members), shares(&after, members));
            prop_assert_eq!(has.iter().sum::<usize>(), before.len());
            prop_assert!(has.iter().all(|share| (fair..=fair + 1).contains(share)));

            // Tries every choice of the members that get the larger shares.
            let choices = (0..1_u32 << members).filter(|set| set.count_ones() as usize == extra);
            let keepable = |set: u32| -> usize {
                (0..members).map(|at| had[at].min(fair + (set >> at & 1) as usize)).sum()
            };
            let kept = before.iter().zip(&after).filter(|(old, new)| old == new).count();
            prop_assert_eq!(Some(kept), choices.map(keepable).max());
        }
    }
}
