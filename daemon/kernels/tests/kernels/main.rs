//! Each set's emulation against plain arithmetic, and each set that this processor has against its emulation.

mod attention;
mod compressed;
mod experts;
mod int4;
mod products;
mod recurrence;

use kvlodge_kernels::{Cpu, Format, Rows, Set};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

type Table = Vec<Vec<f32>>;

/// Values from -1 to 1 that are exact in bf16.
fn random(seed: u64, rows: usize, width: usize) -> Table {
    let mut random = StdRng::seed_from_u64(seed);
    (0..rows).map(|_| (0..width).map(|_| f32::from(random.random::<i8>()) / 128.0).collect()).collect()
}

fn to_rows(table: &Table) -> Rows {
    let mut rows = Rows::new(table.len(), table[0].len()).unwrap();
    table.iter().enumerate().for_each(|(row, values)| rows.row_mut(row).copy_from_slice(values));
    rows
}

fn to_table(rows: &Rows, count: usize) -> Table {
    (0..count).map(|row| rows.row(row).to_vec()).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

#[track_caller]
fn assert_close(got: &Table, expected: &Table, tolerance: f32, what: &str) {
    assert_eq!(got.len(), expected.len());
    for (row, (got, expected)) in got.iter().zip(expected).enumerate() {
        let difference: Vec<f32> = got.iter().zip(expected).map(|(a, b)| a - b).collect();
        let error = (dot(&difference, &difference) / dot(expected, expected)).sqrt();
        assert!(error <= tolerance, "{what}: row {row} is off by {error} of its length");
    }
}

#[track_caller]
fn check_every_set(format: Format, expected: &Table, compute: impl Fn(&mut Cpu) -> Table) {
    let tolerance = if format == Format::Bf16 { 2e-5 } else { 0.04 };
    check_every_set_within(format, expected, tolerance, compute);
}

#[track_caller]
fn check_every_set_within(format: Format, expected: &Table, tolerance: f32, compute: impl Fn(&mut Cpu) -> Table) {
    for set in Set::ALL {
        let emulated = compute(&mut Cpu::emulated(set, format, 1).unwrap());
        assert_close(&emulated, expected, tolerance, &format!("emulated {set:?} {format:?}"));
        if set.is_available() {
            let native = compute(&mut Cpu::new(set, format, 3).unwrap());
            assert_close(&native, &emulated, 0.0, &format!("{set:?} {format:?}"));
        }
    }
}

/// Without it, the other tests would pass on its emulation alone.
#[test]
#[ignore = "needs Arm's dot-product instructions"]
fn this_processor_has_neon() {
    assert!(Set::Neon.is_available());
}
