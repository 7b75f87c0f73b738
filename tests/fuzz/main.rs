//! Runs each fuzzing harness on seeded mutations of its valid inputs.

mod harness;
mod mutate;

use std::panic::catch_unwind;

use fastrand::Rng;

fn setting(name: &str) -> Option<u64> {
    Some(std::env::var(name).ok()?.parse().expect("a number"))
}

fn survives_mutations(name: &str, rounds: u64) {
    let target = harness::find(name);
    let seeds = (target.seeds)();
    for (number, seed) in seeds.iter().enumerate() {
        assert!(target.run(seed), "seed {number} is refused: {seed:02x?}");
    }
    let rounds = rounds * setting("MILLRACE_FUZZ_SCALE").unwrap_or(1);
    let (mut rng, mut taken) = (Rng::with_seed(1), 0);
    for _ in 0..rounds {
        let input = mutate::mutant(&seeds, &mut rng);
        let Ok(is_taken) = catch_unwind(|| target.run(&input)) else {
            let hex = String::from_iter(input.iter().map(|byte| format!("{byte:02x}")));
            panic!("{name} fails on {hex}");
        };
        taken += u64::from(is_taken);
    }
    // A harness that a checksum stops would refuse nearly all of them.
    assert!(
        (rounds / 50..rounds).contains(&taken),
        "{taken} of {rounds} were taken"
    );
}

macro_rules! mutation_tests {
    ($($test:ident: $target:literal, $rounds:literal;)+) => {$(
        #[test]
        fn $test() {
            survives_mutations($target, $rounds);
        }
    )+};
}

mutation_tests! {
    mutated_wire_frames_are_read_or_refused: "wire", 5000;
    mutated_kafka_requests_are_read_or_refused: "kafka", 10000;
    mutated_remoting_frames_are_read_or_refused: "remoting", 10000;
    mutated_grpc_messages_are_read_or_refused: "grpc", 10000;
    mutated_scram_messages_log_nobody_in: "scram", 5000;
    mutated_jwts_keys_and_certificates_are_read_or_refused: "login", 3000;
    mutated_peer_messages_are_read_or_refused: "peer", 3000;
    mutated_filters_are_read_or_refused: "filter", 5000;
    mutated_receipts_are_read_or_refused: "receipt", 5000;
    mutated_segments_are_read_or_refused: "segment", 150;
    mutated_index_runs_are_read_or_refused: "index", 100;
    mutated_checkpoints_are_read_or_refused: "checkpoint", 400;
}
