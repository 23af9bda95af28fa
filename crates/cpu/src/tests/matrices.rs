//! Whole matrices: from the file, packed, shared among nodes, and with only some experts packed.

use super::matmul::{activations, reference};
use super::{all_floats, assert_close, bits, isas};
use crate::dispatch::trials::{random_floats, random_rows};
use crate::threads::nodes::Nodes;
use crate::{Activations, Buffer, Cpu, Dispatch, Forms, Matrix, Threads, Write};
use widelane_base::gguf::{Gguf, Metadata, Tensor, TensorInfo, TensorType, Writer};

/// Four threads on a mock machine, each of whose nodes has this one's first CPUs.
fn cpu(nodes: usize) -> Cpu {
    let nodes = Nodes::among(vec![Vec::from_iter(0..64); nodes], 4);
    Cpu::on_nodes(Threads::exactly(4), all_floats().pop().unwrap().1, nodes).unwrap()
}

fn tensor(ty: TensorType, dims: &[usize], rows: &[u8]) -> (Tensor, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("matrix.gguf");
    let mut writer = Writer::create(&path, &Metadata::default(), &[TensorInfo::new("m", dims, ty)]).unwrap();
    writer.write(rows).unwrap();
    writer.finish().unwrap();
    (Gguf::open(&path).unwrap().tensors()[0].clone(), folder)
}

#[test]
fn ragged_heights_agree_packed_or_not_on_any_number_of_nodes() {
    let mut cpus = [cpu(1), cpu(3)];
    for (ty, depth) in [(TensorType::Q4_K, 256), (TensorType::Q5_0, 96), (TensorType::F16, 32)] {
        for (height, tokens) in [(1, 1), (7, 2), (9, 131), (24, 3), (257, 1), (257, 5), (1000, 1), (2000, 3)] {
            let rows = random_rows(ty, height as u64, height, depth);
            let (tensor, _folder) = tensor(ty, &[depth, height], &rows);
            let values = random_floats(5, tokens * depth);
            let input = activations(&mut cpus[0], depth, &values);

            let mut results = Vec::new();
            for isa in isas() {
                let mut dispatch = Dispatch::new(Some(isa), false, None).unwrap();
                for cpu in &mut cpus {
                    let (mut matrix, mut out) =
                        (Matrix::new(tensor.clone(), 0..height, &mut dispatch), Buffer::default());
                    cpu.project(&input, Write::Replace, [(Some(&matrix), &mut out)]);
                    cpu.pack(&mut [&mut matrix], 1.0, |_| ()).unwrap();
                    cpu.project(&input, Write::Add, [(Some(&matrix), &mut out)]);
                    results.push(out.iter().map(|twice| twice / 2.0).collect::<Vec<_>>());
                }
            }
            assert_close(&results[0], &reference(ty, &rows, &input, &values), 1e-4, &format!("{ty}, {height} rows"));
            assert!(results.iter().all(|result| bits(result) == bits(&results[0])), "{ty}, {height} rows");
        }
    }
}

#[test]
fn no_page_holds_the_rows_of_two_nodes() {
    let (ty, depth, height, experts) = (TensorType::Q8_0, 64, 7 * 32, 3);
    let (tensor, _folder) = tensor(ty, &[depth, height, experts], &random_rows(ty, 1, height * experts, depth));
    let mut matrix = Matrix::new(tensor, 0..height, &mut Dispatch::new(None, false, None).unwrap());
    cpu(2).pack(&mut [&mut matrix], 1.0, |_| ()).unwrap();
    let store = matrix.store.as_ref().unwrap();
    for expert in 0..experts {
        let page = |panel| (store.address(expert, panel).addr() - store.arena().start().addr()) >> 21;
        assert_eq!(Vec::from_iter((0..7).map(page)), [0, 0, 0, 1, 1, 1, 1]);
    }
    assert!(matrix.is_packed() && matrix.packed().is_none(), "a device could not read them");
}

#[test]
fn experts_give_the_same_products_as_they_come_and_go() {
    let (ty, depth, height, experts, tokens) = (TensorType::Q6_K, 256, 70, 5, 2);
    let rows = random_rows(ty, 1, height * experts, depth);
    let (tensor, _folder) = tensor(ty, &[depth, height, experts], &rows);
    let values = random_floats(5, tokens * depth);
    for mut cpu in [cpu(1), cpu(2)] {
        let dense = activations(&mut cpu, depth, &values);
        let of_expert = |rows| reference(ty, rows, &dense, &values);
        let expected = Vec::from_iter(rows.chunks(rows.len() / experts).flat_map(of_expert));
        let mut input = Activations::default();
        input.reset_by_expert(depth, (0..experts).map(|expert| (expert, tokens)), Forms { floats: false, codes: true });
        cpu.fill(&mut input, |slot, row| row.copy_from_slice(&values[slot % tokens * depth..][..depth]));

        let mut matrix = Matrix::new(tensor.clone(), 0..height, &mut Dispatch::new(None, false, None).unwrap());
        cpu.pack(&mut [&mut matrix], 0.5, |_| ()).unwrap();
        for (leaver, newcomer, packed) in [(0, 4, [1, 4]), (1, 3, [3, 4]), (4, 0, [0, 3])] {
            cpu.replace_expert(&matrix, leaver, newcomer);
            assert_eq!(Vec::from_iter((0..experts).filter(|&expert| matrix.has_panels(expert))), packed);
            let mut out = Buffer::default();
            cpu.project(&input, Write::Replace, [(Some(&matrix), &mut out)]);
            assert_close(&out, &expected, 1e-4, &format!("with {packed:?} packed"));
        }
    }
}
