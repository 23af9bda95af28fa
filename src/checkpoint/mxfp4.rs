//! gpt-oss's experts as they were trained: four-bit codes in one tensor, and each block's exponent in another.

use super::experts::FUSED;
use super::{Layout, SourceTensor, View, unsupported};
use crate::Result;
use crate::gguf::{TensorInfo, TensorType};

const BLOCK: usize = 32;
const CODE_BYTES: usize = BLOCK / 2;

impl Layout<'_> {
    pub fn has_mxfp4_experts(&self) -> bool {
        self.has(&format!("{}_blocks", FUSED[0]))
    }

    /// The rows of the gate and of the up matrix alternate in one tensor.
    pub fn mxfp4_experts(&mut self, [count, width]: [usize; 2]) -> Result<()> {
        let hidden = self.hidden;
        if !hidden.is_multiple_of(BLOCK) || !width.is_multiple_of(BLOCK) {
            return Err(unsupported(format!("MXFP4 experts whose rows are no multiple of {BLOCK} values")));
        }
        let [codes, exponents] = self.take_mxfp4(FUSED[0], [count, 2 * width, hidden])?;
        for (half, role) in ["gate", "up"].into_iter().enumerate() {
            let rows = |view: &View, row_bytes| view.clone().gather(row_bytes, move |row| 2 * row + half);
            let parts = [rows(&codes, hidden / 2), rows(&exponents, hidden / BLOCK)];
            self.push_mxfp4(&format!("ffn_{role}_exps.weight"), [hidden, width, count], parts);
        }
        let parts = self.take_mxfp4(FUSED[1], [count, hidden, width])?;
        self.push_mxfp4("ffn_down_exps.weight", [width, hidden, count], parts);
        Ok(())
    }

    fn take_mxfp4(&mut self, name: &str, [count, rows, depth]: [usize; 3]) -> Result<[View; 2]> {
        let name = self.source_name(name);
        Ok([
            self.weights.take_bytes(&format!("{name}_blocks"), &[count, rows, depth / BLOCK, CODE_BYTES])?,
            self.weights.take_bytes(&format!("{name}_scales"), &[count, rows, depth / BLOCK])?,
        ])
    }

    /// The checkpoint has codes 2i and 2i + 1 in byte i of a block. GGUF has the exponent, and then codes i and i + 16.
    fn push_mxfp4(&mut self, name: &str, dims: [usize; 3], [codes, exponents]: [View; 2]) {
        let read_at = Box::new(move |offset: usize, out: &mut [u8]| {
            let (first, blocks) = (offset / (1 + CODE_BYTES), out.as_chunks_mut::<{ 1 + CODE_BYTES }>().0);
            let (mut all_codes, mut all_exponents) = (vec![0; blocks.len() * CODE_BYTES], vec![0; blocks.len()]);
            codes.read_at(first * CODE_BYTES, &mut all_codes)?;
            exponents.read_at(first, &mut all_exponents)?;
            for ((block, codes), exponent) in blocks.iter_mut().zip(all_codes.chunks(CODE_BYTES)).zip(all_exponents) {
                let code = |index: usize| codes[index / 2] >> (index % 2 * 4) & 15;
                *block = std::array::from_fn(|at| if at == 0 { exponent } else { code(at - 1) | code(at + 15) << 4 });
            }
            Ok(())
        });
        let info = TensorInfo::new(name, &dims, TensorType::MXFP4);
        self.push_tensor(SourceTensor { info, read_at, adjust: None, keeps_type: true });
    }
}
