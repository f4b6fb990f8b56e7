//! Copying blocks: the numerics and the names go one way, and the slots of as many as are held come back.

mod receive;
mod send;
mod speed;

pub use self::receive::Holder;
pub use self::send::send;
pub use self::speed::Speed;

pub const PATH: &str = "/peer/v1/blocks";
/// What passes between two steps of an engine, unless a step could compute more.
pub const BATCH_BYTES: usize = 24 << 20;
