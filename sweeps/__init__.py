"""Ready sweeps and bundles. This file makes them part of the wheel."""
