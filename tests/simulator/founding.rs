//! Crashes aimed at the making of a store's lanes, which a random seed seldom lines up.

use std::rc::Rc;

use millrace_runtime::sim::{Crash, Op, Sim};

use crate::node;
use crate::scenario::start;
use crate::world::World;

#[test]
fn lanes_are_not_made_again_while_a_killed_start_may_yet_count_them() {
    for seed in 0..40 {
        let sim = Sim::new(seed);
        let world = Rc::new(World::new(&sim, None));
        node::format(&world, &world.disk);
        let options = node::small_options(&world);

        let mut has_lane = false;
        world.disk.crash_when(Crash::Kill, move |op, path| {
            has_lane |= path.ends_with("lane-0.replica");
            has_lane && op == Op::Write && path.ends_with("millrace.store")
        });
        assert!(start(&world, options.clone()).is_err(), "seed {seed}");

        world.disk.crash_when(Crash::Kill, |op, path| {
            op == Op::Create && path.ends_with("lane-0/0000000000.manifest")
        });
        drop(start(&world, options.clone()));
        world.disk.power_loss();

        let started = start(&world, options).map(drop);
        assert_eq!(started, Ok(()), "seed {seed}");
        world.disk.kill();
    }
}
