"""Attention whose memory grows linearly with the length."""
