from meshfold.kernel import fuse
