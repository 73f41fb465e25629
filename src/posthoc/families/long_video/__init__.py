"""LongVideoGAN's two stages."""
