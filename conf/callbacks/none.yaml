# No samples.
{}
