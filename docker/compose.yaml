# Two nodes train the example on the CPU, and TensorBoard shows it at http://localhost:6006.
#   docker compose -f docker/compose.yaml up --build
x-service: &service
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  volumes:
    - data:/data

x-node: &node
  <<: *service
  command: [/opt/distlog/launch/nodes.sh, /opt/distlog/examples/train.py]
  environment:
    NODES: "2"
    HEAD: node-a
    RANKS: "1"
    OMP_NUM_THREADS: "1"
  shm_size: 1gb  # DataLoader workers pass their batches through it

services:
  node-a:
    <<: *node
    hostname: node-a
  node-b:
    <<: *node
    hostname: node-b
  tensorboard:
    <<: *service
    command: [tensorboard, --logdir=runs, --host=0.0.0.0]
    ports:
      - "127.0.0.1:6006:6006"  # TensorBoard has no login

volumes:
  data:
