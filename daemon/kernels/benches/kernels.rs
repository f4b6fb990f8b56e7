//! The machine's limits, and the kernels beside them, on all cores. An item is a multiply-add.

use divan::Bencher;
use divan::counter::BytesCount;
use kvlodge_kernels::{
    Arena, Attention, BlockTable, Code, CodedRow, Compression, Context, Cpu, Format, Heads, KvDtype, KvPool, Levels,
    Matrix, Operand, Output, Product, Rows, Set,
};

fn sets() -> impl Iterator<Item = Set> {
    Set::ALL.into_iter().filter(|set| set.is_available())
}

/// The last four are as quantized checkpoints store them.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Weights {
    Bf16,
    Int8,
    SearchedInt4,
    Fp8,
    Int4,
    Int4InActOrder,
    Mxfp4,
}

fn ways() -> impl Iterator<Item = (Set, Weights)> {
    let all = [
        Weights::Bf16,
        Weights::Int8,
        Weights::SearchedInt4,
        Weights::Fp8,
        Weights::Int4,
        Weights::Int4InActOrder,
        Weights::Mxfp4,
    ];
    sets().flat_map(move |set| all.map(|weights| (set, weights)))
}

fn pools() -> impl Iterator<Item = (Set, KvDtype)> {
    sets().flat_map(|set| KvDtype::ALL.map(|dtype| (set, dtype)))
}

fn cpu(set: Set, format: Format) -> Cpu {
    Cpu::new(set, format, std::thread::available_parallelism().unwrap().get()).unwrap()
}

fn matrix(cpu: &Cpu, shape: [usize; 2]) -> Matrix {
    let mut matrix = Matrix::new(cpu.packing(), shape, &Arena::new(Matrix::bytes(cpu.packing(), shape)).unwrap());
    let values = vec![0.5; shape[1]];
    (0..shape[0]).for_each(|row| matrix.set_row(row, &values));
    matrix
}

/// The codes are not searched for, as any cost the same to multiply.
fn int4(cpu: &Cpu, shape @ [outputs, inputs]: [usize; 2]) -> Matrix {
    let mut matrix = Matrix::int4(cpu.packing(), shape, Levels::Even, &Arena::new(Matrix::int4_bytes(shape)).unwrap());
    let row = CodedRow { codes: &vec![0x35; inputs / 2], scales: &[0.5], zeros: &[8] };
    (0..outputs).for_each(|output| matrix.set_int4_codes(output, row, inputs).unwrap());
    matrix
}

fn compressed(cpu: &Cpu, shape @ [outputs, inputs]: [usize; 2], compression: Compression) -> Matrix {
    let mut matrix =
        Matrix::compressed(cpu.packing(), shape, &compression, &Arena::new(compression.bytes(shape)).unwrap());
    let (codes, spans) = (vec![0x35; inputs * compression.code.bits() / 8], inputs.div_ceil(compression.span));
    let row = CodedRow { codes: &codes, scales: &vec![0.5; spans], zeros: &vec![8; spans] };
    (0..outputs).for_each(|output| matrix.set_codes(output, row));
    matrix
}

#[divan::bench(args = sets(), sample_count = 20)]
fn limit_of_multiply_adds(bencher: Bencher, set: Set) {
    const COUNT: usize = 1 << 30;
    let mut cpu = cpu(set, Format::Bf16);
    bencher.counter(COUNT).bench_local(|| cpu.spend_multiply_adds(COUNT));
}

#[divan::bench(args = sets(), sample_count = 20)]
fn limit_of_byte_products(bencher: Bencher, set: Set) {
    const COUNT: usize = 1 << 32;
    let mut cpu = cpu(set, Format::Int8);
    bencher.counter(COUNT).bench_local(|| cpu.spend_byte_products(COUNT));
}

#[divan::bench(args = sets(), sample_count = 20)]
fn limit_of_half_products(bencher: Bencher, set: Set) {
    const COUNT: usize = 1 << 31;
    let mut cpu = cpu(set, Format::Int8);
    bencher.counter(COUNT).bench_local(|| cpu.spend_half_products(COUNT));
}

#[divan::bench(args = sets(), sample_count = 20)]
fn limit_of_memory(bencher: Bencher, set: Set) {
    const SHAPE: [usize; 2] = [1 << 18, 1024];
    let mut cpu = cpu(set, Format::Bf16);
    let matrix = matrix(&cpu, SHAPE);
    bencher.counter(BytesCount::new(Matrix::bytes(cpu.packing(), SHAPE))).bench_local(|| cpu.read_through(&matrix));
}

fn product(bencher: Bencher, (set, weights): (Set, Weights), rows: usize, shape @ [outputs, inputs]: [usize; 2]) {
    let format = match weights {
        Weights::Int8 => Format::Int8,
        Weights::SearchedInt4 => Format::Int4,
        _ => Format::Bf16,
    };
    let mut cpu = cpu(set, format);
    let shuffled = || (0..inputs).map(|input| (input * 7919 % inputs) as u32).collect();
    let coded = |code, span, order| compressed(&cpu, shape, Compression { code, span, order });
    let matrix = match weights {
        Weights::Bf16 | Weights::Int8 => matrix(&cpu, shape),
        Weights::SearchedInt4 => int4(&cpu, shape),
        Weights::Fp8 => coded(Code::E4m3, 128, None),
        Weights::Int4 => coded(Code::Int4, 128, None),
        Weights::Int4InActOrder => coded(Code::Int4, 128, Some(shuffled())),
        Weights::Mxfp4 => coded(Code::E2m1, 32, None),
    };
    let mut input = Operand::new(cpu.packing(), rows, inputs).unwrap();
    let mut output = Rows::new(rows, outputs).unwrap();
    cpu.pack(&Rows::new(rows, inputs).unwrap(), 0..rows, None, &mut input);
    bencher.counter(rows * outputs * inputs).bench_local(|| {
        cpu.multiply(Product { input: &input, rows, matrix: &matrix, updates: None }, Output::Replace(&mut output));
    });
}

#[divan::bench(args = ways(), sample_count = 20)]
fn many_rows_by_a_small_matrix(bencher: Bencher, way: (Set, Weights)) {
    product(bencher, way, 512, [3072, 576]);
}

#[divan::bench(args = ways(), sample_count = 3)]
fn many_rows_by_a_large_matrix(bencher: Bencher, way: (Set, Weights)) {
    product(bencher, way, 512, [4096, 8192]);
}

#[divan::bench(args = ways(), consts = [1, 4, 8, 16], sample_count = 10)]
fn few_rows_by_a_matrix_beyond_the_caches<const ROWS: usize>(bencher: Bencher, way: (Set, Weights)) {
    product(bencher, way, ROWS, [1 << 17, 1024]);
}

#[divan::bench(args = pools(), sample_count = 10)]
fn attention_of_512_rows_after_1536(bencher: Bencher, (set, dtype): (Set, KvDtype)) {
    const HEADS: Heads = Heads { queries: 9, kv: 3, size: 64 };
    let (mut cpu, positions) = (cpu(set, Format::Bf16), 1536..2048);
    let pool = &KvPool::new(&mut cpu, HEADS, dtype, 1, positions.end).unwrap();
    let mut step = Attention::new(&cpu, HEADS, 16, positions.len()).unwrap();
    let blocks: Vec<u32> = (0..128).collect();
    let tables = &|_| BlockTable::whole(&blocks);
    step.plan(&mut positions.clone().map(|position| (0, position)), tables);
    let queries = &Rows::new(positions.len(), HEADS.width()).unwrap();
    let mut output = Rows::new(positions.len(), HEADS.queries * HEADS.size).unwrap();
    let context = Context { pool, layer: 0, tables, window: usize::MAX, sinks: &[], queries };
    let multiply_adds = positions.sum::<usize>() * 2 * HEADS.queries * HEADS.size;
    bencher.counter(multiply_adds).bench_local(|| cpu.attend(&step, context, &mut output));
}

fn main() {
    divan::main();
}
