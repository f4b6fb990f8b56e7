//! The tower on kvlodge's own CPU kernels. Its working memory is held only while a tile is computed.

use kvlodge_kernels::{
    Attention, BlockTable, Context, Cpu, Heads, KvDtype, KvPool, Matrix, Operand, Output, Product, Rotation, Rows,
};

use super::packed::{LayerNorm, Packed};
use super::{Config, Result, Tower};

pub struct CpuTower {
    pub config: Config,
    pub cpu: Cpu,
    pub weights: Packed,
}

impl Tower for CpuTower {
    fn embed(&mut self, planes: Vec<f32>) -> Result<Vec<f32>> {
        let mut hidden = self.embed_patches(&planes)?;
        self.encode(&mut hidden)?;
        self.connect(&hidden)
    }
}

impl CpuTower {
    fn embed_patches(&mut self, planes: &[f32]) -> Result<Rows> {
        let vision = &self.config.vision_config;
        let size = vision.image_size;
        let patch = vision.patch_size;
        let count = vision.num_patches();
        let width = 3 * patch * patch;
        let mut pixels = Rows::new(count, width)?;
        let mut hidden = Rows::new(count, vision.hidden_size)?;
        for (index, position) in self.weights.positions.iter().enumerate() {
            let top = index / (size / patch) * patch;
            let left = index % (size / patch) * patch;
            for (line, to) in pixels.row_mut(index).chunks_exact_mut(patch).enumerate() {
                let colour = line / patch;
                let y = top + line % patch;
                let start = (colour * size + y) * size + left;
                to.copy_from_slice(&planes[start..][..patch]);
            }
            hidden.row_mut(index).copy_from_slice(position);
        }
        let mut input = Operand::new(self.cpu.packing(), count, width)?;
        self.cpu.pack(&pixels, 0..count, None, &mut input);
        self.cpu.multiply(product(&input, count, &self.weights.patches), Output::Add(&mut hidden, 1.0));
        Ok(hidden)
    }

    fn encode(&mut self, hidden: &mut Rows) -> Result<()> {
        let Self { config: Config { vision_config: vision, .. }, cpu, weights } = self;
        let count = vision.num_patches();
        let width = vision.hidden_size;
        let head_count = vision.num_attention_heads;
        let heads = Heads { queries: head_count, kv: head_count, size: width / head_count };
        let mut plain = Rows::new(count, width)?;
        let mut qkv = Rows::new(count, heads.width())?;
        let mut input = Operand::new(cpu.packing(), count, width)?;
        let mut inner = Operand::new(cpu.packing(), count, vision.intermediate_size)?;

        // The patches are one sequence in one block, and every angle of rotation is zero.
        let block_size = count.next_multiple_of(16);
        let mut pool = KvPool::new(cpu, heads, KvDtype::Bf16, 1, block_size)?;
        let mut attention = Attention::new(cpu, heads, block_size, count)?;
        attention.plan(&mut (0..count).map(|position| (0, position)), &|_| BlockTable::whole(&[0]));
        attention.see_all();
        let mut angles = Rows::new(count, heads.size)?;
        for row in 0..count {
            angles.row_mut(row)[..heads.size / 2].fill(1.0);
        }

        let normalize = |cpu: &mut Cpu, norm: &LayerNorm, hidden: &Rows, plain: &mut Rows, input: &mut Operand| {
            for row in 0..count {
                norm.apply(hidden.row(row), plain.row_mut(row));
            }
            cpu.pack(plain, 0..count, None, input);
        };
        for layer in &weights.layers {
            normalize(cpu, &layer.attention_norm, hidden, &mut plain, &mut input);
            cpu.multiply(product(&input, count, &layer.qkv), Output::Replace(&mut qkv));
            cpu.store(&attention, &mut qkv, Rotation::plain(&angles), &mut pool, 0);
            let tables = &|_| BlockTable::whole(&[0]);
            let context = Context { pool: &pool, layer: 0, tables, window: count, sinks: &[], queries: &qkv };
            cpu.attend(&attention, context, &mut plain);
            cpu.pack(&plain, 0..count, None, &mut input);
            cpu.multiply(product(&input, count, &layer.output), Output::Add(hidden, 1.0));

            normalize(cpu, &layer.mlp_norm, hidden, &mut plain, &mut input);
            cpu.multiply(product(&input, count, &layer.up), Output::Gelu(&mut inner));
            cpu.multiply(product(&inner, count, &layer.down), Output::Add(hidden, 1.0));
        }
        Ok(())
    }

    fn connect(&mut self, hidden: &Rows) -> Result<Vec<f32>> {
        let side = self.config.rows_per_side();
        let scale = self.config.scale_factor;
        let [outputs, width] = self.config.connector_shape();
        let count = side * side;
        let mut squares = Rows::new(count, width)?;
        let mut rows = Rows::new(count, outputs)?;
        for square in 0..count {
            for (index, to) in squares.row_mut(square).chunks_exact_mut(width / (scale * scale)).enumerate() {
                let y = square / side * scale + index / scale;
                let x = square % side * scale + index % scale;
                self.weights.norm.apply(hidden.row(y * side * scale + x), to);
            }
        }
        let mut input = Operand::new(self.cpu.packing(), count, width)?;
        self.cpu.pack(&squares, 0..count, None, &mut input);
        self.cpu.multiply(product(&input, count, &self.weights.connector), Output::Replace(&mut rows));
        Ok((0..count).flat_map(|row| rows.row(row)).copied().collect())
    }
}

fn product<'a>(input: &'a Operand, rows: usize, matrix: &'a Matrix) -> Product<'a> {
    Product { input, rows, matrix, updates: None }
}
