//! What rendering a prompt asks of a model that takes images.

use std::sync::Arc;

use crate::{Digest, Embedder, Token};

/// Why an image cannot be used, in words for whoever sent it.
pub type ImageError = Box<dyn std::error::Error + Send + Sync>;

pub trait ImageOpener: Send + Sync {
    /// The text that a chat template writes for an image.
    fn placeholder(&self) -> &str;

    /// The token that fills each tile.
    fn image_token(&self) -> Token;

    fn rows_per_tile(&self) -> usize;

    /// Checks the format and the size, and decodes no pixel. In low detail, the whole picture is a single tile.
    fn open(&self, url: &str, low_detail: bool) -> Result<Image, ImageError>;
}

pub struct Image {
    /// Covers the file, which fixes pixels, size and rotation, and the preprocessing.
    pub digest: Digest,
    /// The prompt text that replaces the template's placeholder. It has one run of image tokens for each tile.
    pub layout: String,
    pub tiles: Vec<Tile>,
    pub file: Arc<dyn ImageFile>,
}

pub trait ImageFile: Send + Sync {
    /// Decodes the file and keeps nothing, to refuse a corrupt one before its request starts.
    fn verify(&self) -> Result<(), ImageError>;
}

pub struct Tile {
    pub identity: Digest,
    pub embedder: Arc<dyn Embedder>,
}
