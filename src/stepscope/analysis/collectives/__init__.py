"""Collectives: each rank's alone, then matched across ranks to tell waiting from transfer."""
