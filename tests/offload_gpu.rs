//! Sequences on a GPU that share passes, fork, go back and are guessed for, against the same on the CPU.

mod common;
mod spoilt;

use common::drafts::{KINDS, assert_drafts_change_nothing, deep_and_narrow, guesses};
use common::{bits, ids, load, relative_error};
use widelane::{HeadPlacement, KvType, Logits, Model, Sequence, Step};

/// The bits of each call's logits.
fn conversations(model: &Model) -> Vec<Vec<u32>> {
    let (tokens, mut all) = (ids(400), Vec::new());
    let mut run = |sequences: &mut [Sequence], work: &dyn Fn(usize) -> (usize, Logits)| {
        let step = |(index, sequence)| Step::new(sequence, &tokens[7 * index..][..work(index).0], work(index).1);
        let mut logits = Vec::new();
        model.forward(&mut sequences.iter_mut().enumerate().map(step).collect::<Vec<_>>(), &mut logits).unwrap();
        all.push(bits(&logits));
    };
    let mut sequences: Vec<Sequence> = (0..3).map(|_| model.sequence()).collect();
    run(&mut sequences, &|index| [(61, Logits::Last), (254, Logits::None), (3, Logits::All)][index]);
    // The copies share a page that is partly full, and then cross into new ones.
    sequences.extend((0..3).map(|index| sequences[index].fork().unwrap()).collect::<Vec<_>>());
    (0..5).for_each(|_| run(&mut sequences, &|_| (1, Logits::Last)));
    let checkpoint = sequences[1].fork().unwrap();
    run(&mut sequences[1..2], &|_| (5, Logits::All));
    let went_back = sequences[1].truncate(100) && sequences[0].truncate(64);
    sequences.extend([checkpoint, model.sequence(), sequences[3].fork().unwrap(), sequences[4].fork().unwrap()]);
    run(&mut sequences, &|_| (1, Logits::Last));
    run(&mut sequences, &|index| (index * 3 % 11, [Logits::All, Logits::None, Logits::Last][index % 3]));
    // A new sequence takes the memory that these leave.
    sequences = vec![model.sequence()];
    (0..3).for_each(|_| run(&mut sequences, &|_| (1, Logits::Last)));
    all.push(vec![went_back.into()]);
    all
}

#[test]
#[ignore = "needs a GPU; tools/check_cuda.py runs it"]
fn sequences_on_a_gpu_have_the_cpus_bits() {
    let paths = std::env::var_os("WIDELANE_GPU_MODELS").expect("WIDELANE_GPU_MODELS lists GGUF files, as PATH does");
    for path in std::env::split_paths(&paths) {
        // With one layer resident, the others visit the device in the long passes.
        let everything = (usize::MAX, HeadPlacement::Device, 512);
        for ((layers, head, batch), kv_type) in [
            (everything, KvType::F16),
            (everything, KvType::Q8),
            ((1, HeadPlacement::Host, 37), KvType::F16),
            ((1, HeadPlacement::Device, 512), KvType::Q8),
        ] {
            let [on_cpu, model] = ["none", "cuda"].map(|plugin| {
                let model = load(&path, |options| {
                    (options.offload.plugin, options.kv_type, options.threads) = (plugin.to_owned(), kv_type, Some(2));
                    (options.offload.layers, options.offload.head, options.batch) = (Some(layers), head, batch);
                });
                model.unwrap()
            });
            let expected = conversations(&on_cpu);
            let first_wrong = conversations(&model).iter().zip(&expected).position(|(got, expected)| got != expected);
            assert_eq!(first_wrong, None, "{}, {layers} layers, head on the {head:?}, {kv_type:?}", path.display());
            let report = model.dispatch_report().unwrap();
            assert!(report.faults.is_empty(), "{:?}", report.faults);
            // A lone layer that reads another's cache stays on the host.
            let has_layers = report.tensors.iter().any(|row| row.name.starts_with("blk.") && row.device != "cpu");
            assert!(has_layers || layers == 1);
        }
    }
    let model = load(&spoilt::model_file(), |options| options.offload.plugin = "cuda".to_owned());
    spoilt::assert_a_truncation_forgets_it(&model.unwrap());
}

#[test]
#[ignore = "needs a GPU; tools/check_cuda.py runs it"]
fn draft_blocks_beside_a_gpu_guess_as_on_the_cpu() {
    for (name, model, blocks) in KINDS {
        let (model, blocks) = (deep_and_narrow(model, &[]), blocks.map(|blocks| deep_and_narrow(blocks, &[])));
        let placed = |plugin: &str, layers, head| {
            let model = load(&model, |options| {
                (options.offload.plugin, options.offload.layers) = (plugin.to_owned(), Some(layers));
                (options.offload.head, options.draft_file) = (head, blocks.as_deref().map(Into::into));
            });
            model.unwrap()
        };
        let all_guesses = |model: &Model| {
            let mut sequence = model.sequence();
            [2, 9, 10, 77].map(|len| guesses(model, &mut sequence, &ids(90), len)).concat()
        };
        let expected = all_guesses(&placed("none", 0, HeadPlacement::Host));
        let plain = load(&model, |options| options.drafts = false).unwrap();
        for layers in [usize::MAX, 2] {
            for head in [HeadPlacement::Device, HeadPlacement::Host] {
                let (model, what) = (placed("cuda", layers, head), format!("{name}, {layers} layers, {head:?}"));
                let found = all_guesses(&model);
                assert!(head == HeadPlacement::Device || found == expected, "{what}");
                // A head on the device gives a guess's logits only up to a factor.
                let [found, expected] = [&found, &expected].map(|bits| in_unit_rows(bits, model.vocabulary()));
                assert!(relative_error(&bits(&found), &expected) < 1e-3, "{what}");
                assert_drafts_change_nothing(&model, &plain, &what);
            }
        }
    }
}

fn in_unit_rows(bits: &[u32], width: usize) -> Vec<f32> {
    let mut values: Vec<f32> = bytemuck::pod_collect_to_vec(bits);
    for row in values.chunks_exact_mut(width) {
        let length = row.iter().map(|value| value * value).sum::<f32>().sqrt();
        row.iter_mut().for_each(|value| *value /= length);
    }
    values
}
