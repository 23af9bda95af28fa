use super::guarded::Guarded;
use super::matrix_unit::modelled_gemm;
use super::{all_floats, assert_close, bits, isas};
use crate::dispatch::trials::{find_kernel, random_floats, random_rows, tame_floats};
use crate::memory::activations::{Activations, Forms};
use crate::{Cpu, Isa, Threads};
use widelane_base::gguf::TensorType;
use widelane_kernels::formats::{MATRIX_TYPES, has_short_groups, is_float, matrix_type, pack_panel, panel_bytes};
use widelane_kernels::layout::{BLOCK, GROUP, PANEL_ROWS};
use widelane_kernels::{MatmulFn, PanelJob, Phase, STREAMS, Signature, set_up_thread};

fn depths(ty: TensorType) -> Vec<usize> {
    let depths: &[usize] = if has_short_groups(ty) { &[32, 96, 576, 2880] } else { &[GROUP, 3 * GROUP] };
    depths.iter().map(|depth| depth.next_multiple_of(ty.block_len())).collect()
}

pub fn activations(cpu: &mut Cpu, depth: usize, values: &[f32]) -> Activations {
    let mut input = Activations::default();
    input.reset(depth, values.len() / depth, Forms { floats: true, codes: true });
    cpu.fill(&mut input, |token, row| row.copy_from_slice(&values[token * depth..][..depth]));
    input
}

fn cpu(threads: usize) -> Cpu {
    Cpu::new(Threads::exactly(threads), all_floats().pop().unwrap().1).unwrap()
}

/// A name for messages, the instruction set that the kernel should report, and the kernel.
type Kernel = (String, Isa, MatmulFn);

/// Each kernel that can multiply `ty` by this many tokens on this host, scalar first.
fn kernels(ty: TensorType, tokens: usize) -> Vec<Kernel> {
    let real = |isa: Isa| Some((isa.to_string(), isa, find_kernel(ty, Phase::of_batch(tokens), isa)?));
    let modelled = modelled_gemm(ty, tokens).map(|kernel| ("the model of AMX".to_owned(), Isa::Scalar, kernel));
    isas().into_iter().filter_map(real).chain(modelled).collect()
}

/// The product in f64 of the dequantised rows with the values that the kernel is meant to see.
pub fn reference(ty: TensorType, rows: &[u8], input: &Activations, values: &[f32]) -> Vec<f64> {
    let depth = input.width();
    let mut weights = vec![0.0; rows.len() / ty.bytes_for(depth) * depth];
    (matrix_type(ty).unwrap().dequantize)(rows, &mut weights);
    let value = |token: usize, at: usize| {
        let (group, block) = (&input.groups()[at / GROUP * input.tokens() + token], at % GROUP / BLOCK);
        let rounded = f64::from(group.scales[block]) * f64::from(group.codes[block][at % BLOCK]);
        if is_float(ty) { f64::from(values[token * depth + at]) } else { rounded }
    };
    let tokens = (0..input.tokens()).map(|token| (0..depth).map(|at| value(token, at)).collect::<Vec<_>>());
    let dot = |row: &[f32], token: &[f64]| row.iter().zip(token).map(|(&weight, x)| f64::from(weight) * x).sum();
    tokens.flat_map(|token| weights.chunks(depth).map(|row| dot(row, &token)).collect::<Vec<_>>()).collect()
}

/// Runs every kernel on a panel for each batch size, with a guard page after each buffer and garbage in the output.
fn check_panel(cpu: &mut Cpu, ty: TensorType, rows: &[u8], depth: usize, values: &[f32], batches: &[usize]) {
    let mut panel = vec![0; panel_bytes(ty, depth)];
    pack_panel(ty, depth, rows, &mut panel);
    let mut panel = Guarded::copy_of(&panel);
    let mut run = |(_, isa, kernel): &Kernel, input: &Activations| {
        let (tokens, phase) = (input.tokens(), Phase::of_batch(input.tokens()));
        let (mut groups, mut floats) = (Guarded::copy_of(input.groups()), Guarded::copy_of(&values[..tokens * depth]));
        let mut out = Guarded::copy_of(&vec![f32::NAN; tokens * PANEL_ROWS]);
        let (panel, groups, floats) = (panel.pointer(), groups.pointer(), floats.pointer());
        let job = PanelJob { groups, floats, ..input.job(panel, input.segments()[0]) };
        set_up_thread();
        // SAFETY: the host has the instruction set, and the buffers have exactly the sizes that the job states.
        let ran = unsafe { kernel(&job, out.pointer(), &mut bytemuck::zeroed_box()) };
        assert_eq!(ran, Signature { isa: *isa, phase });
        out.values::<f32>().to_vec()
    };

    let all = activations(cpu, depth, values);
    let scalar = run(&kernels(ty, all.tokens())[0], &all);
    assert_close(&scalar, &reference(ty, rows, &all, values), 1e-4, &format!("{ty}, depth {depth}"));
    for &tokens in batches {
        let input = activations(cpu, depth, &values[..tokens * depth]);
        // Scalar's GEMM is the reference, and its matvec is not.
        for kernel in &kernels(ty, tokens)[usize::from(tokens > 1)..] {
            let result = run(kernel, &input);
            assert_eq!(bits(&result), bits(&scalar[..result.len()]), "{ty} on {}, {depth} by {tokens}", kernel.0);
        }
    }
}

#[test]
fn every_instruction_set_has_every_type() {
    for (isa, ty, phase) in isas()
        .into_iter()
        .flat_map(|isa| MATRIX_TYPES.into_iter().flat_map(move |ty| Phase::ALL.map(|phase| (isa, ty, phase))))
    {
        let integers_only = matches!(isa, Isa::AvxVnni | Isa::Avx512Vnni | Isa::Amx | Isa::Dotprod | Isa::I8mm);
        let exempt = integers_only && is_float(ty) || matches!(isa, Isa::Amx | Isa::I8mm) && phase == Phase::Decode;
        assert_eq!(find_kernel(ty, phase, isa).is_some(), !exempt, "{ty} {phase} {isa}");
    }
}

#[test]
fn kernels_equal_scalar_on_ragged_batches() {
    let (mut cpu, every_batch) = (cpu(1), (1..=23).chain([32, 48, 49, 59]).collect::<Vec<_>>());
    for ty in MATRIX_TYPES {
        for depth in depths(ty) {
            let batches: &[usize] = if depth <= 256 { &every_batch } else { &[1, 3, 11, 19, 48] };
            let values = random_floats(depth as u64, batches[batches.len() - 1] * depth);
            check_panel(&mut cpu, ty, &random_rows(ty, 7, PANEL_ROWS, depth), depth, &values, batches);
        }
    }
}

#[test]
fn several_panels_at_once_equal_one_at_a_time() {
    let mut cpu = cpu(1);
    for (ty, tokens) in MATRIX_TYPES.into_iter().flat_map(|ty| [1, 3, 17, 48, 50].map(|tokens| (ty, tokens))) {
        let depth = depths(ty)[1];
        let (values, bytes) = (random_floats(3, tokens * depth), panel_bytes(ty, depth));
        let input = activations(&mut cpu, depth, &values);
        // Every other panel is skipped, and the last ends at the guard page.
        let mut packed = vec![0; (2 * STREAMS - 1) * bytes];
        for (seed, panel) in (0..).zip(packed.chunks_mut(bytes)) {
            pack_panel(ty, depth, &random_rows(ty, seed, PANEL_ROWS, depth), panel);
        }
        let mut packed = Guarded::copy_of(&packed);
        let mut run = |kernel: MatmulFn, first: usize, panels: usize| {
            let job = input.job(packed.pointer::<u8>().wrapping_add(first * bytes), input.segments()[0]);
            let job = PanelJob { panels, panel_stride: 2 * bytes, ..job };
            let mut out = Guarded::copy_of(&vec![f32::NAN; panels * tokens * PANEL_ROWS]);
            set_up_thread();
            // SAFETY: the host has the instruction set, and the buffers hold the panels and outputs that the job states.
            unsafe { kernel(&job, out.pointer(), &mut bytemuck::zeroed_box()) };
            out.values::<f32>().to_vec()
        };
        let kernels = kernels(ty, tokens);
        let expected: Vec<f32> = (0..STREAMS).flat_map(|panel| run(kernels[0].2, 2 * panel, 1)).collect();
        assert!(expected.iter().all(|value| value.is_finite()));
        for (name, _, kernel) in kernels {
            assert_eq!(bits(&run(kernel, 0, STREAMS)), bits(&expected), "{ty} on {name}, {tokens} tokens");
        }
    }
}

/// Among random scales, the smallest would be lost in the tolerance.
#[test]
fn each_scale_of_nvfp4_is_read_alone() {
    let (mut cpu, ty) = (cpu(1), TensorType::NVFP4);
    for scale in 0..=u8::MAX {
        let mut rows = random_rows(ty, 1, PANEL_ROWS, ty.block_len());
        rows.chunks_exact_mut(ty.block_bytes()).for_each(|block| block[..4].fill(scale));
        check_panel(&mut cpu, ty, &rows, ty.block_len(), &random_floats(2, 4 * ty.block_len()), &[1, 4]);
    }
}

#[test]
fn extreme_codes_do_not_saturate() {
    const DEPTH: usize = 256;
    let mut cpu = cpu(1);
    let signs =
        |period: usize| (0..DEPTH).map(move |at| if (at / period).is_multiple_of(2) { 3000.0 } else { -3000.0 });
    let constant = [3000.0, -3000.0, 0.0].into_iter().flat_map(|value| [value; DEPTH]);
    let mut values = constant.chain([1, 2, 4, 16].into_iter().flat_map(signs)).collect::<Vec<f32>>().repeat(7);
    for ty in MATRIX_TYPES {
        // Each row has one byte throughout its codes and another throughout the last 18 bytes of each block, which
        // hold Q6_K's scales.
        const BYTES: [u8; 5] = [0x00, 0xff, 0x80, 0x7f, 0x77];
        let mut rows = vec![0; PANEL_ROWS * ty.bytes_for(DEPTH)];
        for (index, row) in rows.chunks_mut(ty.bytes_for(DEPTH)).enumerate() {
            row.fill(BYTES[index % 5]);
            if !has_short_groups(ty) {
                row[ty.block_bytes() - 18..].fill(BYTES[index / 5 % 5]);
            }
        }
        tame_floats(ty, &mut rows);
        // Rotating brings all positive and all negative activations to the matvec in turn.
        for _ in 0..2 {
            check_panel(&mut cpu, ty, &rows, DEPTH, &values, &[1, 2, 3, 7, 21, 48]);
            values.rotate_left(DEPTH);
        }
        values.rotate_right(2 * DEPTH);
    }
}

#[test]
fn activations_round_to_the_nearest_code_and_carry_nan() {
    let mut values = random_floats(9, GROUP);
    values[40] = f32::NAN;
    for (isa, floats) in all_floats() {
        let input = activations(&mut Cpu::new(Threads::exactly(1), floats).unwrap(), GROUP, &values);
        let group = &input.groups()[0];
        assert!(group.scales[1].is_nan(), "{isa}");
        for (code, value) in group.codes[0].iter().zip(&values) {
            assert!((f32::from(*code) - value / group.scales[0]).abs() <= 0.5001, "{isa}");
        }
        assert_eq!(group.codes[0].iter().map(|code| code.unsigned_abs()).max(), Some(127));
    }
}
