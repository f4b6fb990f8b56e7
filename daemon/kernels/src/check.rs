//! A quick proof, at start, that a kernel set works on the processor at hand.

use crate::activation::Activation;
use crate::attention::{Attention, BlockTable, Context};
use crate::compressed::{Code, CodedRow, Compression};
use crate::cpu::{Cpu, Error};
use crate::int4::Levels;
use crate::kv::{Heads, KvDtype, KvPool, Rotation};
use crate::matrix::Matrix;
use crate::memory::Arena;
use crate::multiply::{Output, Product};
use crate::packing::Format;
use crate::recurrence::recurrent_answer;
use crate::rows::{Operand, Rows};

const ROWS: usize = 19;
const HEADS: Heads = Heads { queries: 2, kv: 1, size: 32 };
const WIDTH: usize = HEADS.queries * HEADS.size;

pub(crate) fn compare(cpu: &mut Cpu, reference: &mut Cpu) -> Result<(), Error> {
    if cpu.packing.format == Format::Bf16 {
        for code in Code::ALL {
            agree(&compressed_answer(cpu, code)?, &compressed_answer(reference, code)?)?;
        }
    }
    if cpu.packing.format == Format::Int4 {
        agree(&int4_answer(cpu)?, &int4_answer(reference)?)?;
    }
    agree(&recurrent_answer(cpu)?, &recurrent_answer(reference)?)?;
    agree(&answer(cpu)?, &answer(reference)?)
}

fn agree(got: &[f32], expected: &[f32]) -> Result<(), Error> {
    let distance: f32 = got.iter().zip(expected).map(|(a, b)| (a - b) * (a - b)).sum();
    let error = (distance / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
    if error == 0.0 { Ok(()) } else { Err(Error::Wrong(error)) }
}

fn made_up(row: usize) -> [f32; WIDTH] {
    std::array::from_fn(|at| ((row * WIDTH + at).pow(2) as f32).sin() / 2.0)
}

/// Takes made-up rows through every other kind of kernel.
fn answer(cpu: &mut Cpu) -> Result<Vec<f32>, Error> {
    let (packing, shape) = (cpu.packing, [HEADS.width(), WIDTH]);
    let mut matrix = Matrix::new(packing, shape, &Arena::new(Matrix::bytes(packing, shape))?);
    (0..shape[0]).for_each(|row| matrix.set_row(row, &made_up(row)));
    let (mut rows, mut qkv) = (Rows::new(ROWS, WIDTH)?, Rows::new(ROWS, HEADS.width())?);
    let mut angles = Rows::new(ROWS, HEADS.size)?;
    for row in 0..ROWS {
        rows.row_mut(row).copy_from_slice(&made_up(shape[0] + row));
        angles.row_mut(row).copy_from_slice(&made_up(row)[..HEADS.size]);
    }
    let (mut plain, mut gated) = (Operand::new(packing, ROWS, WIDTH)?, Operand::new(packing, ROWS, WIDTH)?);
    let product = |input| Product { input, rows: ROWS, matrix: &matrix, updates: None };
    cpu.pack(&rows, 0..ROWS, None, &mut plain);
    cpu.multiply(product(&plain), Output::Gate(&mut gated, Activation::Silu));

    let mut step = Attention::new(cpu, HEADS, 16, ROWS)?;
    let mut answer = Vec::new();
    for dtype in KvDtype::ALL {
        let tables = &|_| BlockTable::whole(&[1, 0]);
        step.plan(&mut (0..ROWS).map(|position| (0, position)), tables);
        let mut pool = KvPool::new(cpu, HEADS, dtype, 1, 32)?;
        cpu.multiply(product(&gated), Output::Replace(&mut qkv));
        cpu.store(&step, &mut qkv, Rotation::plain(&angles), &mut pool, 0);
        cpu.attend(
            &step,
            Context { pool: &pool, layer: 0, tables, window: usize::MAX, sinks: &[], queries: &qkv },
            &mut rows,
        );
        answer.extend((0..ROWS).flat_map(|row| rows.row(row)));
    }
    Ok(answer)
}

fn compressed_answer(cpu: &mut Cpu, code: Code) -> Result<Vec<f32>, Error> {
    let (compression, shape) = (Compression { code, span: WIDTH, order: None }, [HEADS.size, WIDTH]);
    let mut matrix = Matrix::compressed(cpu.packing, shape, &compression, &Arena::new(compression.bytes(shape))?);
    for row in 0..shape[0] {
        let codes: Vec<u8> = (0..WIDTH * code.bits() / 8).map(|at| (37 * (row + at)) as u8 & 0xf7).collect();
        matrix.set_codes(row, CodedRow { codes: &codes, scales: &[0.5], zeros: &[row as u8 % 16] });
    }
    products(cpu, &matrix)
}

fn int4_answer(cpu: &mut Cpu) -> Result<Vec<f32>, Error> {
    let shape = [HEADS.size, WIDTH];
    let mut matrix = Matrix::int4(cpu.packing, shape, Levels::Bell, &Arena::new(Matrix::int4_bytes(shape))?);
    (0..shape[0]).for_each(|row| matrix.set_int4_row(row, &made_up(row)).expect("the values are below 1"));
    products(cpu, &matrix)
}

/// Takes one made-up row, and then several tiles of them, through a matrix.
fn products(cpu: &mut Cpu, matrix: &Matrix) -> Result<Vec<f32>, Error> {
    let (mut rows, mut output) = (Rows::new(ROWS, WIDTH)?, Rows::new(ROWS, matrix.outputs)?);
    (0..ROWS).for_each(|row| rows.row_mut(row).copy_from_slice(&made_up(row)));
    let mut input = Operand::new(cpu.packing, ROWS, WIDTH)?;
    cpu.pack(&rows, 0..ROWS, None, &mut input);
    let mut answer = Vec::new();
    for rows in [1, ROWS] {
        cpu.multiply(Product { input: &input, rows, matrix, updates: None }, Output::Replace(&mut output));
        answer.extend((0..rows).flat_map(|row| output.row(row)));
    }
    Ok(answer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_answer_agrees() {
        assert!(agree(&[3.0, 4.0], &[3.0, 4.0]).is_ok());
        assert!(agree(&[3.0, 4.000001], &[3.0, 4.0]).is_err());
        assert!(agree(&[3.0, f32::NAN], &[3.0, 4.0]).is_err());
    }
}
