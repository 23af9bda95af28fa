//! Intel's matrix unit, for the GEMM. AVX-512 stages the weights and folds the products.
//!
//! Stable Rust has no intrinsics for it, so the instructions are assembly. The compiler never uses the unit's registers,
//! which therefore keep their values from one statement to the next.

use std::arch::asm;
use std::arch::x86_64::{__cpuid, __cpuid_count};
use std::sync::LazyLock;

use super::avx512vnni;
use super::zmm::Zmm;
use crate::formats::Format;
use crate::loops::ahead::Lookahead;
use crate::loops::lanes::Lanes;
use crate::loops::matrix_unit::{self, MatrixUnit, ROW_BYTES, SIDE, Sweeps};
use crate::loops::tile::Tile;
use crate::{Isa, Job, KernelSet, MatmulKernel, PanelJob, PanelRow, Phase, Staging};

pub const FEATURES: [&str; 2] = ["amx-tile", "amx-int8"];

// It is written out, because the compiler does not know the last two features.
pub static KERNELS: KernelSet = KernelSet {
    isa: Isa::Amx,
    features: &["avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "avx512vnni", FEATURES[0], FEATURES[1]],
    jobs: &[Job::Gemm],
    prefetching: Zmm::PREFETCHING,
    set_up_thread: Some(give_registers_their_shapes),
    matmuls: &[GEMM],
    loops: None,
};

const GEMM: &[MatmulKernel] =
    with_matrix_types!(integer_rows!(GEMM ["avx512f", "avx512bw", "avx512vl"] Prefill gemm Amx 1));

struct Amx(());

impl Amx {
    const ISA: Isa = Isa::Amx;
}

/// The unit takes whole registers of tokens, if they are enough to repay its longer staging, and VNNI takes the rest.
///
/// # Safety
/// As for a [`MatmulFn`](crate::MatmulFn).
#[inline(always)]
unsafe fn gemm<F: Format, U, const R: usize>(_: U, job: &PanelJob, out: *mut PanelRow, staging: &mut Staging) {
    let for_few = const { avx512vnni::KERNELS.matmul(F::RECORD.ty, Phase::Prefill).expect("VNNI has every type") };
    let for_one = const { avx512vnni::KERNELS.matmul(F::RECORD.ty, Phase::Decode).expect("VNNI has every type") };
    let fewest = SIDE
        * if F::HALVES {
            3
        } else if F::HAS_MINS {
            2
        } else {
            1
        };
    if job.tokens < fewest {
        for_few(job, out, staging);
        return;
    }
    let (whole, rest) = (job.tokens - job.tokens % SIDE, job.tokens % SIDE);
    for index in 0..job.panels {
        let (job, out) = (PanelJob { panel: job.panel(index), panels: 1, ..*job }, out.add(index * job.tokens));
        matrix_unit::gemm::<F, Zmm, Amx>(Zmm(()), &PanelJob { tokens: whole, ..job }, out, staging);
        if rest > 0 {
            let job = PanelJob { tokens: rest, groups: job.groups.add(whole), ..job };
            (if rest == 1 { for_one } else { for_few })(&job, out.add(whole), staging);
        }
    }
}

impl Sweeps for Amx {
    type Unit = Self;

    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
    unsafe fn sweep<const HALVES: bool, const HAS_MINS: bool, const SHORT_SCALES: bool>(
        tile: Tile,
        count: usize,
        staging: &Staging,
        ahead: &mut Lookahead,
    ) {
        matrix_unit::sweep::<Amx, Zmm, 1, HALVES, HAS_MINS, SHORT_SCALES>(Zmm(()), tile, count, staging, ahead);
    }
}

/// Gives `$body` a register's number as a constant, as an instruction needs it.
macro_rules! with_register {
    ($name:ident = $number:ident in [$($value:literal)*] $body:block) => {
        match $number {
            $($value => {
                const $name: usize = $value;
                $body
            })*
            _ => unreachable!("the register has another use"),
        }
    };
}

impl MatrixUnit for Amx {
    #[inline(always)]
    unsafe fn load(register: usize, at: *const u8, stride: usize) {
        with_register!(TO = register in [2 3 4 5 6 7] {
            asm!("tileloadd tmm{}, [{} + {}]", const TO, in(reg) at, in(reg) stride, options(nostack, preserves_flags));
        });
    }

    #[inline(always)]
    unsafe fn clear(sums: usize) {
        with_register!(SUMS = sums in [0 1] {
            asm!("tilezero tmm{}", const SUMS, options(nomem, nostack, preserves_flags));
        });
    }

    #[inline(always)]
    unsafe fn multiply(sums: usize, tokens: usize, weights: usize) {
        with_register!(SUMS = sums in [0 1] {
            with_register!(TOKENS = tokens in [2 3 4 5] {
                with_register!(WEIGHTS = weights in [6 7] {
                    asm!(
                        "tdpbssd tmm{}, tmm{}, tmm{}",
                        const SUMS, const TOKENS, const WEIGHTS,
                        options(nomem, nostack, preserves_flags)
                    );
                });
            });
        });
    }

    #[inline(always)]
    unsafe fn store(sums: usize, at: *mut u8, stride: usize) {
        with_register!(SUMS = sums in [0 1] {
            asm!("tilestored [{} + {}], tmm{}", in(reg) at, in(reg) stride, const SUMS, options(nostack, preserves_flags));
        });
    }
}

/// What `ldtilecfg` reads: palette 1, each register's bytes in a row from byte 16 on, and its rows from byte 48 on.
static CONFIGURATION: [u8; 64] = {
    let mut bytes = [0; 64];
    bytes[0] = 1;
    let mut register = 0;
    while register < 8 {
        (bytes[48 + register], bytes[16 + 2 * register]) = (SIDE as u8, ROW_BYTES as u8);
        register += 1;
    }
    bytes
};

/// Loading the configuration is much slower than reading it, so it is loaded only if it differs.
///
/// # Safety
/// The host must have the [`FEATURES`].
unsafe fn give_registers_their_shapes() {
    let mut present = [0_u8; 64];
    asm!("sttilecfg [{}]", in(reg) present.as_mut_ptr(), options(nostack, preserves_flags));
    if present != CONFIGURATION {
        asm!("ldtilecfg [{}]", in(reg) CONFIGURATION.as_ptr(), options(readonly, nostack, preserves_flags));
    }
}

/// Whether this process may use the unit.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Absent,
    /// The CPU has it, but the operating system will not keep its registers.
    Refused,
    Granted,
}

/// The first look asks the operating system, once for the whole process.
pub static ACCESS: LazyLock<Access> = LazyLock::new(|| {
    const TILE_AND_INT8: u32 = 0b11 << 24;
    if __cpuid(0).eax < 7 || __cpuid_count(7, 0).edx & TILE_AND_INT8 != TILE_AND_INT8 {
        Access::Absent
    } else if request_registers() {
        Access::Granted
    } else {
        Access::Refused
    }
});

/// `arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`. It fails before Linux 5.16, and if a thread has a signal
/// stack that is too small for the registers.
#[cfg(target_os = "linux")]
fn request_registers() -> bool {
    const ARCH_PRCTL: usize = 158;
    const REQUEST_PERMISSION: usize = 0x1023;
    const TILE_DATA: usize = 18;
    let status: usize;
    // SAFETY: the call touches no memory of the process, and `syscall` overwrites only the registers that are named.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") ARCH_PRCTL => status, in("rdi") REQUEST_PERMISSION, in("rsi") TILE_DATA,
            lateout("rcx") _, lateout("r11") _,
            options(nostack)
        );
    }
    status == 0
}

/// Other systems are not asked, so the unit stays unused there.
#[cfg(not(target_os = "linux"))]
fn request_registers() -> bool {
    false
}
