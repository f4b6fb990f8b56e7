mod pictures;
mod tiny;
mod tower;
