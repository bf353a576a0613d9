"""Answering requests that come and go while others run. Nothing here knows HTTP."""
