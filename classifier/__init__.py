"""What `fit` builds: pictures → tower → features → head → leaf logits → calibration → answer."""
