//! Replays a model's picks through the cache's policy, with no GPU, and prints the hit rate for some sizes of cache.
//!
//!     python3 tools/record_picks.py MODEL TEXT... | cargo run -p widelane-cuda --example replay_picks SIZE...
//!
//! Each line of input is one mixture: its number of experts, how many a token uses, and then each token's picks.

use std::error::Error;

use widelane_plugin::popularity::Popularity;

/// The hits in a cache that starts with the first `size` experts, and is never too busy to take a newcomer.
fn hits(experts: usize, used: usize, picks: &[u32], size: usize) -> usize {
    let (mut popularity, mut hits) = (Popularity::new(experts), 0);
    let mut held = Vec::from_iter((0..experts).map(|expert| expert < size));
    for token in picks.chunks_exact(used) {
        hits += token.iter().filter(|&&expert| held[expert as usize]).count();
        popularity.observe(token, used);
        if let Some((newcomer, leaver)) = popularity.replacement(token, |expert| held[expert]) {
            held.swap(newcomer, leaver);
        }
    }
    hits
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut mixtures: Vec<Vec<u32>> = Vec::new();
    for line in std::io::stdin().lines() {
        mixtures.push(line?.split_whitespace().map(str::parse).collect::<Result<_, _>>()?);
    }
    for size in std::env::args().skip(1) {
        let (size, mut all_hits, mut all_picks) = (size.parse()?, 0, 0);
        for mixture in &mixtures {
            let [experts, used, picks @ ..] = &mixture[..] else { return Err("a line lacks its two counts".into()) };
            all_hits += hits(*experts as usize, *used as usize, picks, size);
            all_picks += picks.len();
        }
        println!(
            "{size} experts of each mixture: {:.1}% of {all_picks} picks",
            100.0 * all_hits as f64 / all_picks as f64
        );
    }
    Ok(())
}
