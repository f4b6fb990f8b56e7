/// Why a model or an adapter cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    File(#[from] kvlodge_checkpoint::Error),
    #[error("{0}")]
    Options(String),
    #[error("{0}")]
    Compute(String),
}

impl Error {
    pub(crate) fn memory(cause: std::io::Error) -> Self {
        Self::Options(format!("cannot set aside memory for the weights: {cause}"))
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::Compute(error.to_string())
    }
}

impl From<kvlodge_backend::BackendError> for Error {
    fn from(error: kvlodge_backend::BackendError) -> Self {
        Self::Compute(error.0)
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;
